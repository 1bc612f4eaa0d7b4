"""`run_script`: runs source code as a script in a fresh interpreter, with a timeout and stable output."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pitfalls import startup
from pitfalls.frames import hidden
from pitfalls.ranks import janitor, transcripts
from pitfalls.ranks.environment import torchrun_variables
from pitfalls.ranks.transcripts import describe_exit
from pitfalls.ranks.waiting import ECHO, GRACE_SECONDS, STARTUP_SECONDS

SCRIPT = "script.py"


@dataclass
class Interpreter:
    label: str
    folder: Path
    process: subprocess.Popen[bytes]

    def output(self) -> str:
        return transcripts.spliced(self.folder, self.folder)

    def family(self) -> list[tuple[str, Path]]:
        """Itself and those of its descendants that are still running."""
        members = [(self.label, self.folder)]
        for _, folder in members:  # grows as we go
            found = transcripts.children(transcripts.read(folder / "output"))
            members += [(name, self.folder / child) for child, name in found]
        return [(name, folder) for name, folder in members if (folder / "stack").exists()]


@hidden
def run_script(source: str, *, nproc: int | None = None, cpu: bool = False, timeout: float = 60) -> None:
    """Runs `source` as `script.py` in an empty temporary folder, and prints its output.

    `nproc` starts that many copies, with the environment that `torchrun` would give them. `cpu` hides all
    GPUs, real and virtual. A failure raises ChildProcessError, and a hang TimeoutError.
    """
    if not isinstance(source, str):
        raise TypeError(f"run_script needs Python source code as a string, not {type(source).__name__}")
    if nproc is not None:
        startup.check_count("nproc", nproc)
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")

    with ExitStack() as cleanup:
        scratch = cleanup.enter_context(janitor.scratch_folder())
        home = scratch / "home"
        home.mkdir()
        (home / SCRIPT).write_text(textwrap.dedent(source), "utf-8")
        common = dict(os.environ) | {"TMPDIR": str(scratch), "PYTHON_COLORS": "0"}
        if cpu:
            common.pop(startup.VIRTUAL_GPUS, None)
            common["CUDA_VISIBLE_DEVICES"] = ""

        interpreters = []
        for rank, variables in enumerate(cleanup.enter_context(torchrun_variables(nproc)) if nproc else [{}]):
            folder = scratch / str(rank)
            environment = common | variables | startup.passing_on(startup.OUTPUT_FOLDER, str(folder))
            process = subprocess.Popen(
                [sys.executable, SCRIPT],
                stdin=subprocess.DEVNULL,
                cwd=home,
                env=environment,
                start_new_session=True,
            )
            cleanup.callback(process.wait)
            cleanup.enter_context(janitor.disposing(process.pid))
            interpreters.append(Interpreter(f"rank {rank}" if nproc else SCRIPT, folder, process))

        try:
            _wait(interpreters, timeout, imports_torch="torch" in source)
        finally:
            for interpreter in _without_echoes(interpreters):
                text = interpreter.output().replace(f"{home}{os.sep}", "")
                print(transcripts.labelled(interpreter.label, text.splitlines()) if nproc else text, end="")
        if error := _error(_without_echoes(interpreters), timeout):
            raise type(error)(str(error).replace(f"{home}{os.sep}", ""))


def _wait(interpreters: list[Interpreter], timeout: float, imports_torch: bool) -> None:
    began, failed_at = time.time(), None
    marks = [interpreter.folder / "imported-torch" for interpreter in interpreters]
    while None in (codes := [interpreter.process.poll() for interpreter in interpreters]):
        now = time.time()
        imports = [mark.stat().st_mtime for mark in marks if mark.exists()]
        if imports_torch and len(imports) < len(marks):
            deadline = began + timeout + STARTUP_SECONDS
        else:
            deadline = min(max([began, *imports]), began + STARTUP_SECONDS) + timeout
        if any(codes):
            failed_at = failed_at or now
            deadline = failed_at + GRACE_SECONDS
        if now > deadline:
            return
        time.sleep(0.02)


def _last_line(interpreter: Interpreter) -> str:
    return interpreter.output().strip().rpartition("\n")[2]


def _without_echoes(interpreters: list[Interpreter]) -> list[Interpreter]:
    """Leaves out ranks that failed only because another had gone: what they say varies from run to run."""
    failed = [interpreter for interpreter in interpreters if interpreter.process.returncode]
    echoes = [interpreter for interpreter in failed if ECHO.search(interpreter.output())]
    return [interpreter for interpreter in interpreters if interpreter not in echoes or echoes == failed]


def _error(interpreters: list[Interpreter], timeout: float) -> Exception | None:
    for interpreter in interpreters:
        if code := interpreter.process.returncode:
            reason = _last_line(interpreter) if code > 0 and "Traceback" in interpreter.output() else ""
            return ChildProcessError(
                f"{interpreter.label} {describe_exit(code)}" + f": {reason}" * bool(reason)
            )
    stuck = [interpreter for interpreter in interpreters if interpreter.process.returncode is None]
    if not stuck:
        return None
    members = [member for interpreter in stuck for member in interpreter.family()]
    transcripts.request_stacks([each.process.pid for each in stuck], [folder for _, folder in members])
    finished = [
        f"{interpreter.label} has exited." for interpreter in interpreters if interpreter not in stuck
    ]
    positions = [transcripts.position(*member) for member in members]
    return TimeoutError("\n".join([f"Still running after {timeout:g} s.", *positions, *finished]))
