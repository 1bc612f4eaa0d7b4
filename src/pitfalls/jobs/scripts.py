"""`run_script`: runs source code as a script in a fresh interpreter, with a timeout and stable output."""

import os
import subprocess
import sys
import textwrap
from collections.abc import Sequence

from pitfalls import limits
from pitfalls.frames import hidden
from pitfalls.jobs import machines, stacks
from pitfalls.jobs.environment import rank_variables
from pitfalls.jobs.output import describe_exit, labelled, spliced
from pitfalls.jobs.supervisor import Job, Member
from pitfalls.lookup.echoes import is_secondary

SCRIPT = "script.py"


@hidden
def run_script(
    source: str, *, args: Sequence[str] = (), nproc: int | None = None, cpu: bool = False, timeout: float = 60
) -> None:
    """Runs source code as `script.py`, in a fresh interpreter and an empty temporary folder.

    Use it when the way in which processes start is the subject, because `launch` changes what they share.
    In a notebook, a cell is run that way by

    ```text
    %%run_script [--nproc N] [--cpu] [--timeout SECONDS] [--args=WORDS] [--record NAME] [--source NAME]
    ```

    Each `multiprocessing` child's output is labelled, and printed where the child was started. A failure
    raises `ChildProcessError`, and a hang `TimeoutError`. Time spent importing torch does not count.
    A deadlock is reported as by `launch`.

    `nproc` starts that many ranks with `torchrun`'s environment. `cpu` hides all GPUs: beside a real one, a
    parent's `backward()` can make a forked child's raise. `--record` puts a record of the run in the
    variable `NAME`, and `--source` the script's text. `args` are the script's own arguments.
    """
    if not isinstance(source, str):
        raise TypeError(f"run_script needs Python source code as a string, not {type(source).__name__}")
    if isinstance(args, str):
        raise TypeError(f"args must be a list of words, such as {args.split()}")
    if nproc is not None:
        limits.check_count("nproc", nproc)
    limits.check_timeout(timeout)

    with Job() as job:
        home = job.folder / "home"
        home.mkdir()
        (home / SCRIPT).write_text(textwrap.dedent(source), "utf-8")
        common, changes = {"TMPDIR": str(job.folder), "PYTHON_COLORS": "0"}, {}
        if cpu:
            common["CUDA_VISIBLE_DEVICES"], changes["gpus"] = "", 0
        nodes = machines.count(nproc, 1) if nproc and not cpu else 1
        ranks = job.enter_context(rank_variables(nproc, nodes, job.folder)) if nproc else [{}]
        for rank, variables in enumerate(ranks):
            label = f"rank {rank}" if nproc else SCRIPT
            environment = machines.environment(
                job, common | variables, output=str(job.folder / label), **changes
            )
            command = [sys.executable, *(["-u"] if nproc else []), SCRIPT, *args]
            job.start(
                label,
                command,
                rank if nproc else None,
                stdin=subprocess.DEVNULL,
                cwd=home,
                env=environment,
                start_new_session=True,
            )

        def shortened(text: str) -> str:
            return text.replace(f"{home}{os.sep}", "")

        try:
            for _ in job.watch_from_python(timeout, lambda: _is_starting(job)):
                pass
        finally:
            members = _without_secondary_failures(job)
            for member in members:
                text = shortened(_output(job, member))
                print(labelled(member.label, text.splitlines()) if nproc else text, end="")
        if error := _error(job, members, timeout):
            error.args = (shortened(str(error)),)
            for report in job.reports().values():
                error.add_note(shortened(f"\n{report}"))
            raise error


def _is_starting(job: Job) -> bool:
    processes = job.monitor.processes
    return any(member.pid not in processes for member in job.running) or any(
        process.imports for process in processes.values()
    )


def _output(job: Job, member: Member) -> str:
    return spliced(job.folder / member.label, job.monitor.child_outputs)


def _last_line(job: Job, member: Member) -> str:
    return _output(job, member).strip().rpartition("\n")[2]


def _without_secondary_failures(job: Job) -> list[Member]:
    """Leaves out ranks that failed only because another had gone: what they say varies from run to run."""
    failed = [member for member in job.members if member.has_failed]
    secondary = [member for member in failed if is_secondary(member.error or _last_line(job, member))]
    return [member for member in job.members if member not in secondary or secondary == failed]


def _family(job: Job, member: Member) -> list[tuple[str, int]]:
    """A member and its `multiprocessing` descendants that are still running, with their names."""
    family = [(member.label, member.pid)]
    for _, parent in family:  # grows as we go
        family += [(each.name, pid) for pid, each in job.monitor.processes.items() if each.parent == parent]
    return [(name, pid) for name, pid in family if name]


def _error(job: Job, members: list[Member], timeout: float) -> Exception | None:
    for member in members:
        if member.status:
            message = f"{member.label} {describe_exit(member.status)}"
            if member.status > 0 and "Traceback" in _output(job, member):
                message += f": {_last_line(job, member)}"
            return ChildProcessError(message)
    if not job.running:
        return None
    found = job.stacks()
    positions = [
        stacks.describe(name, found.get(pid, []))
        for member in job.running
        for name, pid in _family(job, member)
    ]
    finished = [f"{member.label} has exited." for member in members if member.status is not None]
    return TimeoutError("\n".join([f"Still running after {timeout:g} s.", *positions, *finished]))
