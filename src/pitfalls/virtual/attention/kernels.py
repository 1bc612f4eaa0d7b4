"""CUDA's three fused attention operators, with the shapes and layouts of attention.cu's results."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pitfalls.child.config import Config
from pitfalls.virtual.attention.arithmetic import Attention
from pitfalls.virtual.generators import GeneratorState
from pitfalls.virtual.placement import visible_place

Results = tuple[Any, ...]


def reserve(query: Tensor, dropout: float) -> GeneratorState:
    generator: Any = torch.cuda.default_generators[visible_place(query)]
    return generator.reserve() if dropout else GeneratorState(0)


def packed(state: GeneratorState) -> Tensor:
    return torch.tensor([state.seed, state.offset], dtype=torch.uint64)


def numbers(tensor: Tensor) -> list[int]:
    """Not through `Tensor.tolist`, which `fit` would take for the reader's own reading of values."""
    return torch._C.TensorBase.tolist(tensor)


def _seed_and_offset(state: GeneratorState) -> list[Tensor]:
    return [number.clone() for number in packed(state).view(torch.int64)]


def _unpacked(seed: Tensor, offset: Tensor) -> GeneratorState:
    return GeneratorState(int(seed) % 2**64, int(offset) % 2**64)


def _like(model: Tensor, values: Tensor) -> Tensor:
    """alloc_with_matching_layout: `values`, with the dtype of `model` and its order of dimensions."""
    if model.shape == values.shape:
        return torch.empty_like(model).copy_(values)
    order = sorted(range(model.dim()), key=model.stride, reverse=True)
    return torch.empty_permuted(values.shape, order, dtype=model.dtype).copy_(values)


def _sequence_first(model: Tensor, values: Tensor) -> Tensor:
    return torch.empty_permuted(values.shape, (0, 2, 1, 3), dtype=model.dtype).copy_(values)


def _in_aligned_rows(model: Tensor, values: Tensor) -> Tensor:
    length = values.size(-1)
    return model.new_empty(*values.shape[:-1], length + -length % 16)[..., :length].copy_(values)


def window(query: Tensor, key: Tensor, left: int = -1, right: int = -1) -> Tensor:
    """Flash attention's band, as a bias. It is aligned at the bottom right, and -1 is no limit."""
    queries, keys = query.size(2), key.size(2)
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    outside = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
    return torch.zeros(queries, keys).masked_fill_(outside, -math.inf)


def require_half(query: Tensor) -> None:
    """Except in the runs by which `pitfalls check` compares gradients, which turn autocast to float32."""
    if query.dtype not in (torch.float16, torch.bfloat16) and not Config.of().reference_folder:
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
    dropout: float,
    state: GeneratorState,
) -> Attention:
    require_half(query)
    if is_causal and query.size(2) != key.size(2):
        return Attention(query, key, value, window(query, key, right=0), False, scale, dropout, state)
    return Attention(query, key, value, None, is_causal, scale, dropout, state)


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Results:
    state = reserve(query, dropout)
    output, logsumexp = _flash(query, key, value, is_causal, scale, dropout, state).forward()
    random = packed(state), torch.zeros((), dtype=torch.uint64)
    lengths = None, None, query.size(2), key.size(2)
    return _like(query, output), logsumexp.contiguous(), *lengths, *random, query.new_empty(0)


def flash_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    *others: Any,
    scale: float | None = None,
) -> Results:
    *_, dropout, is_causal, state, _ = others
    attention = _flash(query, key, value, is_causal, scale, dropout, GeneratorState(*numbers(state)))
    return tuple(map(_like, (query, key, value), attention.backward(grad, output, logsumexp)[:3]))


def efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    for_backward: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Results:
    if bias is not None and bias.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    state = reserve(query, dropout)
    output, logsumexp = Attention(query, key, value, bias, is_causal, scale, dropout, state).forward()
    logsumexp = functional.pad(logsumexp, (0, -query.size(2) % 32), value=math.inf).contiguous()
    if not for_backward:
        logsumexp = logsumexp.new_empty(*query.shape[:2], 0)
    return _sequence_first(query, output), logsumexp, *_seed_and_offset(state)


def efficient_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    output: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    offset: Tensor,
    dropout: float,
    wanted: list[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Results:
    attention = Attention(query, key, value, bias, is_causal, scale, dropout, _unpacked(seed, offset))
    if logsumexp.size(2) < query.size(2):  # forward was told that only the bias needs a gradient
        _, logsumexp = attention.forward()
    for_bias = bias is not None and wanted[3]
    *gradients, grad_bias = attention.backward(grad, output, logsumexp[..., : query.size(2)], for_bias)
    grad_bias = _in_aligned_rows(query, grad_bias) if for_bias and grad_bias is not None else None
    return *map(_sequence_first, (query, key, value), gradients), grad_bias


def cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    for_backward: bool,
    dropout: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Results:
    state = reserve(query, dropout)
    output, logsumexp = Attention(query, key, value, bias, is_causal, scale, dropout, state).forward()
    lengths = None, None, query.size(2), key.size(2)
    return _like(query, output), logsumexp.contiguous()[..., None], *lengths, *_seed_and_offset(state), None


def cudnn_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    seed: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    *others: Any,
    scale: float | None = None,
) -> Results:
    *_, dropout, is_causal = others
    attention = Attention(query, key, value, bias, is_causal, scale, dropout, _unpacked(seed, offset))
    gradients = attention.backward(grad, output, logsumexp.reshape(query.shape[:3]))
    return tuple(map(_like, (query, key, value), gradients[:3]))


ATTENTION_KERNELS: dict[str, Callable[..., Any]] = {
    "aten::_scaled_dot_product_flash_attention": flash,
    "aten::_scaled_dot_product_flash_attention_backward": flash_backward,
    "aten::_scaled_dot_product_efficient_attention": efficient,
    "aten::_scaled_dot_product_efficient_attention_backward": efficient_backward,
    "aten::_scaled_dot_product_cudnn_attention": cudnn,
    "aten::_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
}
