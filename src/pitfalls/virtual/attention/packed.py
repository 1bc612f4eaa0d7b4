"""The operators beneath the fused ones, which `varlen_attn` and `CausalBias` call themselves.

They take (batch, sequence, heads, features), or (tokens, heads, features) with each sequence's start.
They are registered as CPU kernels, since `varlen_attn` is a custom operator and our modes are off inside it.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pitfalls.frames import hidden
from pitfalls.patches import Patches
from pitfalls.virtual.attention import kernels
from pitfalls.virtual.attention.arithmetic import Attention
from pitfalls.virtual.generators import GeneratorState
from pitfalls.virtual.placement import place_of
from pitfalls.virtual.unsupported import refusing

_FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT = 1, 2  # sdp::CustomMaskType


def _sequences(tensor: Tensor, starts: Tensor | None) -> list[Tensor]:
    """Views of (batch, heads, sequence, features)."""
    if starts is None:
        return [tensor.transpose(1, 2)]
    bounds = itertools.pairwise(kernels.numbers(starts))
    return [tensor[None, start:end].transpose(1, 2) for start, end in bounds]


def _rows(logsumexp: Tensor, starts: Tensor | None) -> list[Tensor]:
    if starts is None:
        return [logsumexp]
    return [logsumexp[None, :, start:end] for start, end in itertools.pairwise(kernels.numbers(starts))]


def _flash_parts(
    tensors: tuple[Tensor, Tensor, Tensor],
    starts: tuple[Tensor | None, Tensor | None, Tensor | None],
    dropout: float,
    is_causal: bool,
    state: GeneratorState,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    num_splits: int | None = None,
    **others: Any,
) -> Iterator[tuple[int, Attention]]:
    """One for each sequence that is not empty, with its number."""
    _require_plain(**others)
    kernels.require_half(tensors[0])
    left, right = (-1 if size is None else size for size in (window_size_left, window_size_right))
    for number, (query, key, value) in enumerate(zip(*map(_sequences, tensors, starts))):
        if query.numel() and key.numel():
            band = kernels.window(query, key, left, 0 if is_causal else right)
            own = GeneratorState((state.seed + number) % 2**64, state.offset)
            yield number, Attention(query, key, value, band, False, scale, dropout, own)


def _require_plain(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            refusing(f"the `{name}` argument of CUDA's attention kernels")()


def flash(query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> kernels.Results:
    starts, key_starts, _, _, dropout, is_causal, _ = others
    state, output = kernels.reserve(query, dropout), torch.zeros_like(query)
    logsumexp = torch.zeros_like(query[..., 0].mT, dtype=torch.float32).contiguous()
    outputs, rows = _sequences(output, starts), _rows(logsumexp, starts)
    all_starts = starts, key_starts, key_starts
    for number, part in _flash_parts((query, key, value), all_starts, dropout, is_causal, state, **options):
        outputs[number][:], rows[number][:] = part.forward()
    return output, logsumexp, kernels.packed(state), torch.zeros((), dtype=torch.uint64), query.new_empty(0)


def flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any
) -> kernels.Results:
    output, logsumexp, starts, key_starts, _, _, dropout, is_causal, state, _ = others
    tensors, all_starts = (query, key, value), (starts, key_starts, key_starts)
    gradients = tuple(map(torch.zeros_like, tensors))
    targets = list(zip(*map(_sequences, gradients, all_starts)))
    given = list(zip(_sequences(grad, starts), _sequences(output, starts), _rows(logsumexp, starts)))
    random_state = GeneratorState(*kernels.numbers(state))
    for number, part in _flash_parts(tensors, all_starts, dropout, is_causal, random_state, **options):
        for target, gradient in zip(targets[number], part.backward(*given[number])):
            target[:] = gradient
    return gradients


def _masking(query: Tensor, key: Tensor, bias: Tensor | None, mask_type: int) -> tuple[Tensor | None, bool]:
    if mask_type != _FROM_BOTTOM_RIGHT:
        return bias, mask_type == _FROM_TOP_LEFT
    band = kernels.window(query, key, right=0).to(query.dtype)
    return band if bias is None else bias + band, False


def efficient(*args: Any, scale: float | None = None, **options: Any) -> kernels.Results:
    query, key, value = (tensor.transpose(1, 2) for tensor in args[:3])
    bias, starts, _, _, _, dropout, mask_type, *for_backward = args[3:]
    _require_plain(cu_seqlens_q=starts, **options)
    bias, is_causal = _masking(query, key, bias, mask_type)
    output, *rest = kernels.efficient(
        query, key, value, bias, any(for_backward), dropout, is_causal, scale=scale
    )
    return output.transpose(1, 2), *rest, query.size(2), key.size(2)


def efficient_backward(*args: Any, scale: float | None = None, **options: Any) -> kernels.Results:
    grad, query, key, value, output = (tensor.transpose(1, 2) for tensor in (*args[:4], args[5]))
    logsumexp, dropout, seed, offset, mask_type, for_bias = args[10:]
    bias, is_causal = _masking(query, key, args[4], mask_type)
    saved = grad, query, key, value, bias, output, logsumexp, seed, offset
    *gradients, grad_bias = kernels.efficient_backward(
        *saved, dropout, [True, True, True, for_bias], is_causal, scale=scale
    )
    return *(gradient.transpose(1, 2) for gradient in gradients), grad_bias


def _for_gpus(name: str, kernel: Any) -> Any:
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if place_of(args[1]) < 0:
                raise NotImplementedError(
                    f"Could not run 'aten::{name}' with arguments from the 'CPU' backend."
                )
            return kernel(*args, **kwargs)

    return hidden(run)


def install(patches: Patches) -> None:
    library = torch.library.Library("aten", "IMPL", "CPU")
    patches.callback(library._destroy)
    for name, kernel in {
        "_flash_attention_forward": flash,
        "_flash_attention_backward": flash_backward,
        "_efficient_attention_forward": efficient,
        "_efficient_attention_backward": efficient_backward,
    }.items():
        library.impl(name, _for_gpus(name, kernel))
