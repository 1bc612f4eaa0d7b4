"""What the library adds to a notebook: `%%run_script` on import, and hints on `%load_ext pitfalls`."""

import argparse
import contextlib
import shlex
import sys
import traceback
from typing import Any

import pitfalls


def run_script_cell(line: str, cell: str, namespace: dict[str, Any]) -> None:
    """%%run_script [--cpu] [--nproc N] [--timeout SECONDS] [--args=WORDS] [--record NAME] [--source NAME]"""
    parser = argparse.ArgumentParser("%%run_script", add_help=False, exit_on_error=False)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--nproc", type=int)
    parser.add_argument("--timeout", type=float, default=60)
    parser.add_argument("--args", type=shlex.split, default=[])
    parser.add_argument("--record")
    parser.add_argument("--source")
    try:
        options, unknown = parser.parse_known_args(shlex.split(line))
        if unknown:
            raise ValueError(f"Unknown option {unknown[0]}. Usage: {run_script_cell.__doc__}")
        if options.source:
            namespace[options.source] = cell
        with pitfalls.record() if options.record else contextlib.nullcontext() as run:
            if options.record:
                namespace[options.record] = run
            pitfalls.run_script(
                cell, args=options.args, nproc=options.nproc, cpu=options.cpu, timeout=options.timeout
            )
    except Exception as error:
        # The frames that matter are in the script's output. IPython's would repeat the whole cell.
        lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])]
        error._render_traceback_ = lambda: lines  # type: ignore[attr-defined]
        raise


def register() -> None:
    if shell := sys.modules["IPython"].get_ipython():

        def run_script(line: str, cell: str) -> None:
            run_script_cell(line, cell, shell.user_ns)

        run_script.__doc__ = run_script_cell.__doc__
        shell.register_magic_function(run_script, "cell")


def _hint(result: Any) -> None:
    from pitfalls.lookup.answers import hint

    if isinstance(error := getattr(result, "error_in_exec", None), Exception):
        # Numbered as in IPython's tracebacks, the cell's lines count as evidence, and never as the error.
        cell = [f"  {number} {line}\n" for number, line in enumerate(result.info.raw_cell.splitlines(), 1)]
        print(hint("".join(cell + traceback.format_exception(error))), end="")


def start_hints(shell: Any) -> None:
    stop_hints(shell)
    shell.events.register("post_run_cell", _hint)


def stop_hints(shell: Any) -> None:
    with contextlib.suppress(ValueError):
        shell.events.unregister("post_run_cell", _hint)
