"""The functions in the first cell of a downloaded chapter. All that follows this line is copied there."""

import base64
import glob
import importlib.metadata
import importlib.util
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import urllib.request

from IPython import get_ipython
from packaging.requirements import Requirement


def _put_on_path(folder: str) -> None:
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    importlib.invalidate_caches()


def _is_installed(requirement: str) -> bool:
    wanted = Requirement(requirement)
    try:
        return wanted.specifier.contains(importlib.metadata.version(wanted.name), prereleases=True)
    except importlib.metadata.PackageNotFoundError:
        return False


def _pip_install(*arguments: str) -> str:
    """Returns what went wrong, if anything did."""
    pip = ["-m", "pip"]
    if not importlib.util.find_spec("pip"):  # as in uv's environments. Python itself comes with a copy.
        wheels = glob.glob(os.path.join(os.path.dirname(os.__file__), "ensurepip/_bundled/pip-*.whl"))
        pip = [os.path.join(wheels[0], "pip")] if wheels else pip
    command = [sys.executable, *pip, "install", "--quiet", "--disable-pip-version-check", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    return (result.stderr or f"Exit code {result.returncode}") if result.returncode else ""


def _provide(*requirements: str) -> None:
    """Installs what is lacking in a temporary folder, and never a second torch."""
    if not (lacking := [each for each in requirements if not _is_installed(each)]):
        return
    folder = tempfile.mkdtemp(prefix="pitfalls-packages-")
    # With `--target` alone, pip ignores what is installed. So it is asked first what exactly it would add.
    report, torch = os.path.join(folder, "plan.json"), "torch==" + importlib.metadata.version("torch")
    if not (problem := _pip_install("--dry-run", "--report", report, *lacking, torch)):
        with open(report, encoding="utf-8") as file:
            plan = ["{name}=={version}".format(**each["metadata"]) for each in json.load(file)["install"]]
        print("Installing", *plan, "in a temporary folder")
        problem = _pip_install("--no-deps", "--target", folder, *plan)
    if problem:
        raise RuntimeError(
            f"This notebook needs {', '.join(lacking)}, which pip could not install. Add that to the "
            f"environment of {sys.executable}, and run this cell again. pip said:\n{problem}"
        )
    _put_on_path(folder)


def _expect_error(name: str, cell: str) -> None:
    """Shows a cell's error and lets "Run all" go on. It stops if the error is not the intended one."""
    result = get_ipython().run_cell(cell)
    raised = type(result.error_before_exec or result.error_in_exec).__name__
    if raised != name.strip():
        instead = "it did not" if result.success else f"raised {raised}"
        raise AssertionError(f"This cell should raise {name}, but {instead}.")


def _set_up(*requirements: str, address: str = "", packed: str = "") -> str:
    """Unpacks the library's source, from an address or from base64, and returns its folder."""
    if sys.version_info[:2] < (3, 11):  # noqa: UP036 (this runs in the reader's kernel)
        raise RuntimeError(f"The book needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    if not _is_installed("torch"):
        raise RuntimeError(f"Install torch in the environment of {sys.executable}. Any build will do.")
    _provide(*requirements)
    try:
        contents = urllib.request.urlopen(address, timeout=60).read() if address else base64.b64decode(packed)
    except OSError as error:
        raise RuntimeError(f"Could not download the book's library from {address}: {error}") from None
    folder = tempfile.mkdtemp(prefix="pitfalls-library-")
    with tarfile.open(fileobj=io.BytesIO(contents)) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
        archive.extractall(folder)
    _put_on_path(*glob.glob(os.path.join(folder, "*", "src")))
    get_ipython().register_magic_function(_expect_error, "cell", "expect_error")
    return folder
