"""Kills a rank of complete-script at each file operation of a save, and runs the same command again."""

import os
import re
import signal
import sys
import traceback

import pytest
import torch

from tests.book import complete_script as scripts

# Four steps. The second save also deletes the first.
COMMAND = "--epochs=1 --micro-batch=16 --dropout=0.2 --save-every=1 --keep=1 --find-unused-parameters"
EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


def is_watched():
    """Whether this is the second save, or the export."""
    frames = [
        frame for frame, _ in traceback.walk_stack(None) if frame.f_globals.get("__name__") == "__main__"
    ]
    return any(
        frame.f_code.co_name == "export" or (frame.f_code.co_name == "save" and frame.f_locals["step"] == 2)
        for frame in frames
    )


def watched(rank, path, out, victim):
    """Returns this rank's operations. It dies before the one whose rank and number are `victim`."""
    operations, fsync = [], os.fsync

    def reach(operation, damage=lambda: None):
        if is_watched():
            if (rank, len(operations)) == victim:
                damage()
                os.kill(os.getpid(), signal.SIGKILL)
            operations.append(operation)

    def on_event(event, args):
        if event in EVENTS and isinstance(args[0], str | os.PathLike) and not os.path.isabs(args[0]):
            reach(event)

    def write_and_sync(file):
        reach("write", lambda: os.ftruncate(file, os.fstat(file).st_size // 2))
        fsync(file)
        reach("close")

    sys.addaudithook(on_event)
    os.fsync = write_and_sync
    scripts.as_main(path, f"{COMMAND} --out={out}")
    return operations


def files(folder):
    return sorted(file.name for file in folder.iterdir())


@pytest.mark.parametrize("name", scripts.SCRIPTS)
def test_after_a_kill_at_any_point_the_same_command_ends_with_the_same_weights(tmp_path, name):
    path = scripts.download(tmp_path, name, scripts.UNUSED_LAYER)
    operations = scripts.start(watched, path, "whole", None)
    assert set(operations[0]) == EVENTS | {"write", "close"}
    assert ("write" in operations[1]) == (name == scripts.FSDP)
    whole = tmp_path / "whole"

    victims = {
        f"rank{rank}-{number}-{operation}": (rank, number)
        for rank, own in enumerate(operations)
        for number, operation in enumerate(own)
    }
    for out, victim in victims.items():
        with pytest.raises(ChildProcessError, match="SIGKILL"):
            scripts.start(watched, path, out, victim)
        for checkpoint in (tmp_path / out).glob("step-*"):
            assert files(checkpoint) == files(whole / "step-000000004"), out
        assert not (tmp_path / out / "model.pt").exists(), out

    resumed_from = set()
    for out, printed in zip(victims, scripts.run(path, *(f"{COMMAND} --out={out}" for out in victims))):
        resumed_from.update(re.findall(r"(\d) of 4 steps done", printed))
        torch.testing.assert_close(
            scripts.weights(tmp_path / out), scripts.weights(whole), rtol=0, atol=0, msg=out
        )
        assert files(tmp_path / out) == files(whole), out
    assert resumed_from == {"1", "2", "4"}
