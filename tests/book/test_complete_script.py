"""What the scripts of complete-script copy from other chapters, and what they refuse."""

import ast
import json
import re
import shutil

import pytest
import torch

from tests.book import complete_script as scripts
from tests.book.complete_script import DDP, FSDP, SCRIPTS, download, run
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


def test_both_files_pass_ruff(tmp_path, python):
    result = python(
        "-m", "ruff", "check", "--isolated", "--select=E,F,I", *(download(tmp_path, s) for s in SCRIPTS)
    )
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
        "batch_size": "--batch-size=16",
        "start_from": "--start-from=a/step-000000004",
    }
    longer = "--out=b --start-from=a/step-000000004 --epochs=2 --lr=0.5 --dtype=float16"
    first, *refused, harmless, went_on, again, reordered = run(
        download(tmp_path, script),
        *(f"--out=a --epochs=1 --log-every=2 {change}" for change in ["", *changes.values()]),
        "--out=a --epochs=1 --micro-batch=2 --keep=1 --save-every=2 --gradient-checkpointing",
        longer,
        longer,
        "--out=c --start-from=a/step-000000004 --epochs=1 --batch-size=16",
    )
    assert re.search(r"step 2: loss \d\.\d{2,}, .* skipped 0, samples_per_second \d", first)
    for name, error in zip(changes, refused, strict=True):
        assert error.startswith(f"ValueError('a/step-000000004 was made with {name}=")
    assert "4 of 4 steps done" in harmless
    assert "with epochs=1, not 2" in went_on and "4 of 8 steps done" in went_on
    assert scripts.metrics(tmp_path / "b")[5]["lr"] > 0.2
    assert "8 of 8 steps done" in again
    assert "with batch_size=32, not 16. Start a new run" in reordered


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_resume_in_float16_with_dropout_and_workers_is_exact(tmp_path, script):
    """The loss is so large that the first steps overflow, until the scale has fallen."""
    path = download(tmp_path, script, [['reduction="sum")', 'reduction="sum") * 40']])
    command = "--dtype=float16 --dropout=0.2 --epochs=2 --log-every=1 --save-every=1 --keep=9"
    run(path, f"{command} --out=whole")
    shutil.copytree(tmp_path / "whole/step-000000001", tmp_path / "resumed/step-000000001")
    run(path, f"{command} --out=resumed --workers=1")
    whole, resumed = (scripts.metrics(tmp_path / out) for out in ("whole", "resumed"))
    assert whole[1]["skipped"] == 1 and 1 < whole[8]["skipped"] == resumed[8]["skipped"] < 7
    torch.testing.assert_close(
        *(scripts.weights(tmp_path / out) for out in ("resumed", "whole")), rtol=0, atol=0
    )


def test_bad_batches_in_a_row_stop_the_job_also_across_a_resume(tmp_path):
    path = download(tmp_path, DDP, scripts.bad_samples("True"))
    for error in run(path, *["--out=a --epochs=6 --micro-batch=16"] * 2):
        assert error.startswith("FloatingPointError('20 steps were not finite')")
    assert not (tmp_path / "a/model.pt").exists()


def test_a_batch_size_that_cannot_work_is_refused(tmp_path):
    odd, large = run(download(tmp_path, DDP), "--out=a --batch-size=33", "--out=a --batch-size=132")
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
        (tmp_path / rank).mkdir()
        download(tmp_path / rank, DDP)
    with pytest.raises(FileNotFoundError, match="rank 1 cannot see run"):
        scripts.start(lambda rank: scripts.as_main(tmp_path / str(rank) / DDP, "--out=run"))


def test_under_fsdp_a_buffer_that_nothing_sets_is_named(tmp_path):
    edit = ["        self.head =", "        self.scale = nn.Buffer(torch.ones(16))\n        self.head ="]
    with pytest.raises(RuntimeError, match=r"\['scale'\]"):
        run(download(tmp_path, FSDP, [edit]), "--out=a")


def test_the_fsdp_script_passes_pitfalls_check(tmp_path, python):
    command = download(tmp_path, FSDP), "--out=a", "--dropout=0.1", "--workers=0"
    result = python("-m", "pitfalls", "check", "--nodes=2", "--nproc=1", "--json=report.json", *command)
    assert result.returncode == 0, result.stdout + result.stderr
    checked = json.loads((tmp_path / "report.json").read_text())["checked"]
    assert {"optimizer-before-sharding", "sharded-checkpoint", "repeated-randomness"} <= set(checked)
