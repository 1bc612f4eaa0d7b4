"""What the scripts of complete-script copy from other chapters, and what they refuse."""

import ast
import itertools
import multiprocessing
import os
import re
import subprocess
from unittest import mock

import pytest
import torch

from pitfalls.child import config
from pitfalls.diagnose.training.assessment import Training
from pitfalls.trace.log import Reader
from tests.book import complete_script as scripts
from tests.book.complete_script import DDP, FSDP, SCRIPTS, download, run
from tests.quick import only_first
from tools import ROOT, notebooks
from tools.readers.blocks import in_short


def definition(text, name):
    (node,) = (node for node in ast.parse(text).body if getattr(node, "name", None) == name)
    return ast.unparse(node)


@pytest.mark.parametrize(
    "name, chapter, holders",
    [
        ("StepGuard", "loss-scaling", SCRIPTS),
        ("seed_cpu", "inexact-resume", SCRIPTS),
        ("save_atomically", "checkpoint-race", SCRIPTS),
        ("StopRequest", "preemption", SCRIPTS),
        ("any_rank", "preemption", SCRIPTS),
        ("shield_worker", "preemption", SCRIPTS),
        ("materialize", "meta-init", [FSDP]),
        ("save_sharded", "sharded-checkpoint", [FSDP]),
        ("load_sharded", "sharded-checkpoint", [FSDP]),
    ],
)
def test_a_copy_is_the_same_code_as_its_chapters_block(name, chapter, holders):
    for script in holders:
        assert definition(scripts.source(script), name) == definition(in_short(chapter), name)


def test_inexact_resume_has_the_same_atomic_save():
    copy, home = (
        definition(in_short(each), "save_atomically") for each in ("inexact-resume", "checkpoint-race")
    )
    assert copy == home


def test_the_job_file_is_preemptions():
    cells = notebooks.read_plainly(ROOT / "notebooks/foundations/complete-script.ipynb").cells
    job_file = in_short("preemption", "3").replace("train.py", "train.py --out runs/first")
    assert any(f"```bash\n{job_file}\n```" in cell.source for cell in cells)


def test_both_files_pass_ruff(tmp_path, python):
    for script in SCRIPTS:
        (tmp_path / script).write_text(scripts.source(script))
    result = python("-m", "ruff", "check", "--isolated", "--select=E,F,I", *SCRIPTS)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("script", SCRIPTS)
def test_another_experiment_is_refused_in_the_same_folder_and_announced_in_a_new_one(tmp_path, script):
    changes = {
        "weights": "--weights=a/model.pt",
        "dropout": "--dropout=0.5",
        "clip": "--clip=0.1",
        "epochs": "--epochs=4",
        "lr": "--lr=0.1",
        "dtype": "--dtype=float32",
        "seed": "--seed=1",
        "batch_size": "--batch-size=8",
        "start_from": "--start-from=a/step-000000003",
    }
    longer = "--out=b --start-from=a/step-000000003 --epochs=2 --lr=0.5 --dtype=float16"
    first, *refused, harmless, went_on, again, reordered = run(
        download(tmp_path, script),
        *(f"--out=a --epochs=1 --log-every=2 {change}" for change in ["", *changes.values()]),
        "--out=a --epochs=1 --micro-batch=2 --keep=1 --save-every=2 --gradient-checkpointing"
        " --save-minutes=1 --validate-every=1",
        longer,
        longer,
        "--out=c --start-from=a/step-000000003 --epochs=1 --batch-size=8",
        ranks=2 if script == DDP else 1,  # the scripts share this code, and FSDP's ranks cost more
    )
    assert re.search(r"step 2: loss \d\.\d{2,}, .* skipped 0, samples_per_second \d", first)
    for name, error in zip(changes, refused, strict=True):
        assert error.startswith(f"ValueError('a/step-000000003 was made with {name}=")
    assert "3 of 3 steps done" in harmless
    assert "with epochs=1, not 2" in went_on and "3 of 6 steps done" in went_on
    assert scripts.metrics(tmp_path / "b")[5]["lr"] > 0.1
    assert "6 of 6 steps done" in again
    assert "with batch_size=16, not 8. Start a new run" in reordered


def sigterm_in_forward(number):
    """As torchrun sends it: from another process, to the rank's process group. Returns the hook's handle."""
    calls, group = itertools.count(1), os.getpid()

    def send(module, _):
        if isinstance(module, torch.nn.Embedding) and next(calls) == number:
            assert multiprocessing.active_children(), "there is no worker to shield"
            subprocess.run(["bash", "-c", f"kill -TERM -- -{group}"], start_new_session=True, check=True)

    return torch.nn.modules.module.register_module_forward_pre_hook(send)


def whole_stopped_and_resumed(rank, path, command):
    with scripts.one_group():
        scripts.as_main(path, f"{command} --out=whole")
        with sigterm_in_forward(3 if rank == 1 else None):  # the first micro-batch of step 2
            printed = scripts.as_main(path, f"{command} --out=resumed --workers=1")
        assert not os.path.exists("resumed/model.pt")
        torch.distributed.barrier()
        return printed + scripts.as_main(path, f"{command} --out=resumed")


@pytest.mark.parametrize("script", only_first(SCRIPTS))
def test_a_resume_after_sigterm_in_float16_with_dropout_and_workers_is_exact(tmp_path, script):
    """The loss is so large that the first steps overflow, until the scale has fallen."""
    path = download(tmp_path, script, [['reduction="sum")', 'reduction="sum") * 40']])
    printed, _ = scripts.start(whole_stopped_and_resumed, path, "--dtype=float16 --dropout=0.2 --log-every=1")
    assert "stopped on request, at step 2 of 6" in printed and "2 of 6 steps done" in printed
    whole, resumed = (scripts.metrics(tmp_path / out) for out in ("whole", "resumed"))
    assert whole[2]["skipped"] == 2 and whole[6]["skipped"] < 6
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(
        *(scripts.weights(tmp_path / out) for out in ("resumed", "whole")), rtol=0, atol=0
    )


def long_runs(rank, path):
    """Only rank 1 sees the stop file, and only it finds that a save is late."""
    with scripts.one_group():
        with mock.patch.dict(os.environ, {"STOP_FILE": str(path)} if rank == 1 else {}):
            printed = [scripts.as_main(path, "--out=a --epochs=1") for _ in range(3)]
        minutes = 0 if rank == 1 else 30
        return [*printed, scripts.as_main(path, f"--out=b --validate-every=2 --save-minutes={minutes}")]


def test_a_stop_file_or_a_late_save_on_one_rank_counts_for_all(tmp_path):
    (first, second, last, timed), _ = scripts.start(long_runs, download(tmp_path, DDP))
    assert "stopped on request, at step 1 of 3" in first and "stopped on request, at step 2 of 3" in second
    assert "stopped" not in last and (tmp_path / "a/model.pt").exists()  # a stop in the last step finishes
    assert re.findall(r"step (\d): saved in", timed) == list("123456")
    assert re.findall(r"step (\d): validation_loss", timed) == list("2346")


def test_bad_batches_in_a_row_stop_the_job_also_across_a_resume_and_bad_batch_sizes_at_once(tmp_path):
    path = download(tmp_path, DDP, scripts.bad_samples("True"))
    *errors, odd, large = run(
        path, *["--out=a --epochs=2 --batch-size=4"] * 2, "--out=b --batch-size=33", "--out=b --batch-size=52"
    )
    for error in errors:
        assert error.startswith("FloatingPointError('20 steps were not finite')")
    assert (tmp_path / "a/step-000000012").exists() and not (tmp_path / "a/model.pt").exists()
    assert "multiple of 2" in odd and "larger than the training set" in large


@pytest.mark.parametrize("command, message", [("", "required: --out"), ("--out=a --clip=0", "above 0")])
def test_a_bad_command_line_is_refused(tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [DDP, *command.split()])
    exec(scripts.source(DDP), names := {"__name__": "train"})
    with pytest.raises(SystemExit):
        names["parse_arguments"]()
    assert message in capsys.readouterr().err


def test_a_folder_that_is_not_shared_is_refused(tmp_path):
    for rank in "01":
        download(tmp_path / rank, DDP)
    with pytest.raises(FileNotFoundError, match="rank 1 cannot see run"):
        scripts.start(lambda rank: scripts.as_main(tmp_path / str(rank) / DDP, "--out=run"))


def test_under_fsdp_a_buffer_that_nothing_sets_is_named(tmp_path):
    edit = ["        self.head =", "        self.scale = nn.Buffer(torch.ones(16))\n        self.head ="]
    with pytest.raises(RuntimeError, match=r"\['scale'\]"):
        run(download(tmp_path, FSDP, [edit]), "--out=a", ranks=1)


def test_the_fsdp_script_passes_the_rules_of_pitfalls_check(tmp_path):
    """Under `launch`, to start no interpreter. The combinations compare its gradients with one process."""
    path, reader, training = download(tmp_path, FSDP), Reader(tmp_path / "events"), Training()
    with config.changed(check_log=str(reader.path)):
        scripts.start(lambda _: scripts.as_main(path, "--out=a --dropout=0.1"))
    for event in reader.new_events():
        training.add(event)
    assessment = training.assess(has_finished=True)
    assert not assessment.findings and not assessment.missing
    assert {"optimizer-before-sharding", "repeated-randomness"} <= assessment.checked
