"""Holds virtual GPUs to the parity table, and tests the plumbing of the runs that need real GPUs."""

import pytest
import torch

from pitfalls import launch, run_script, use_gpus
from pitfalls.child import config
from tools import ROOT, parity, verification
from tools.one_gpu.session import SHARING
from tools.parity import __main__ as parity_check
from tools.parity import sides

NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


ALONE = [program for program in parity.programs() if program.ranks == 1]
IN_RANKS = [program for program in parity.programs() if program.ranks > 1] + [SHARING]


@pytest.mark.parametrize("program", ALONE, ids=lambda program: program.name)
def test_program_gives_what_pytorch_would(gpus, program):
    outcome = parity.outcome(program.source)
    assert program.is_expected(outcome), outcome


def test_programs_in_ranks_give_what_pytorch_would():
    outcomes = sides.run(IN_RANKS, 1, virtual=True, jobs=3)
    wrong = {
        each.name: outcomes[each.name] for each in IN_RANKS if not each.is_expected(outcomes[each.name].text)
    }
    assert IN_RANKS and not wrong


def test_every_program_in_the_files_is_read_and_has_a_name_of_its_own():
    count = sum(file.read_text().count("\n== ") for file in ROOT.glob("tools/parity/*.txt"))
    assert len({program.name for program in parity.programs()}) == count


def test_two_sides_that_both_crash_agree_only_if_that_is_expected():
    crash = sides.Outcome("(it ended with status -6)", "")
    assert sides.difference(parity.Program("a", 1, "", "2"), crash, crash)
    assert not sides.difference(parity.Program("a", 1, "", crash.text), crash, crash)


@pytest.mark.slow
def test_parity_check_lists_a_difference(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so the "real" side has no GPU
    same, different = (
        parity.Program(source, 1, source, "") for source in ("1 + 1", "torch.cuda.device_count()")
    )
    assert parity_check.differences([same, different], 1) == {different.name: {"real": "0", "virtual": "1"}}


@pytest.fixture
def no_real_gpus(monkeypatch):
    monkeypatch.setattr(verification, "describe_torch", lambda real: {"real_gpus": []})


def test_parity_check_does_what_one_gpu_allows(no_real_gpus, monkeypatch, capsys):
    monkeypatch.setattr(parity_check, "differences", lambda chosen, gpus: {})
    with config.changed(gpus=1):
        assert parity_check.main(["on one GPU, twice", "a stranded tensor"]) == 0
    assert "0 of 1 programs differ; 1 more need a second GPU" in capsys.readouterr().out


def test_virtual_gpus_cannot_pass_for_real_ones_in_a_record(no_real_gpus, tmp_path, capsys):
    with config.changed(gpus=1), pytest.raises(SystemExit, match="2"):
        parity_check.main([f"--write-record={tmp_path}"])
    assert "on real GPUs" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_parity_check_needs_a_gpu(no_real_gpus, capsys):
    with pytest.raises(SystemExit, match="2"):
        parity_check.main([])
    assert "at least one real GPU" in capsys.readouterr().err


def test_the_gpu_run_stops_at_once_without_two_gpus(python, tmp_path):
    options = ["--nbval", "notebooks/ddp/gradient-scale.ipynb", "--write-record", tmp_path]
    result = python("-m", "pytest", *options, env=NO_GPUS | {"PITFALLS_GPUS": "real"}, cwd=ROOT)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "needs at least two, and torch sees 0" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.fixture
def server(monkeypatch):
    """A mock of a machine with eight real GPUs."""
    import os

    def count():
        return len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3,2,1,0")
    monkeypatch.setenv("PITFALLS_GPUS", "real")
    monkeypatch.setattr(torch.cuda, "device_count", count)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Mock")
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", count, raising=False)
    # Importing PyTorch's test data, as the sweep does, locks these flags.
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with config.changed(real_gpus=False):
        yield os.environ


def test_a_server_with_eight_gpus_shows_exactly_two(server, capsys):
    use_gpus(2)
    use_gpus(2)
    assert server["CUDA_VISIBLE_DEVICES"] == "7,6"
    assert not torch.backends.cudnn.allow_tf32
    assert capsys.readouterr().out.count("Using 2 real GPUs (Mock)") == 2


def test_children_of_real_gpus_have_no_tf32_and_no_warning_from_cublas(server, capsys):
    program = (
        "import warnings; from pitfalls import use_gpus; import torch\n"
        "warnings.warn('Attempting to run cuBLAS, but there was no current CUDA context! Attempting to')\n"
        "print(torch.backends.cudnn.allow_tf32)"
    )
    use_gpus(2)
    capsys.readouterr()
    run_script(program)
    launch(lambda rank: exec(program), world_size=1, backend=None)
    assert capsys.readouterr().out == "False\n[rank 0] False\n"


def test_real_gpus_never_fall_back(server, monkeypatch):
    with pytest.raises(RuntimeError, match="9 GPUs are needed and this process sees 8"):
        use_gpus(9)
    monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 8)
    with pytest.raises(RuntimeError, match="already started with 8 GPUs"):
        use_gpus(2)
