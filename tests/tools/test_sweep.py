"""A quick sample of `make sweep`."""

import pytest
import torch

from tools.sweep import distributed, mixed, samples
from tools.sweep.__main__ import REASONS

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("gpus")]


@pytest.mark.slow
def test_a_sample_of_operators():
    names = [name for name in sorted(samples.OPERATORS)[::12] if name not in REASONS.get("operators", {})]
    assert sum(samples.check_operator(name, limit=2) for name in [*names, "sgn"]) > len(names)


def test_a_sample_of_modules():
    names = [name for name in sorted(samples.MODULES)[::6] if name not in REASONS.get("modules", {})]
    assert sum(samples.check_module(name, limit=1) for name in names) >= len(names)


def test_every_operators_family():
    assert sum(map(mixed.check_family, mixed.wrappers())) > 2000


@pytest.mark.parametrize(
    "fault, error", [(lambda x: x.cpu(), samples.Disagreement), (lambda x: x + x.is_cuda, AssertionError)]
)
def test_the_sweep_notices_a_wrong_device_or_value(monkeypatch, fault, error):
    monkeypatch.setattr(samples.OPERATORS["abs"], "op", lambda x: fault(torch.abs(x)))
    with pytest.raises(error):
        samples.check_operator("abs", limit=1)


@pytest.mark.slow
def test_a_sample_of_pytorchs_nccl_tests():
    found = distributed.outcomes("^test_(all_gather_v_cuda|all_gather|ddp_uneven_inputs)$")
    assert found["test_all_gather_v_cuda"].count() == 1
    assert found["test_all_gather"].count() == 0  # of CPU tensors, so PyTorch skips it
    with pytest.raises(AssertionError, match="Not run"):
        found["test_ddp_uneven_inputs"].count()
