"""The library and the notebooks, away from the checkout: a wheel, a download and the Colab copies.

PITFALLS_COLAB_PYTHON names an interpreter with Colab's versions and without this package. Unset, the copies
run on this interpreter, and the test checks that they use their own library.
"""

import copy
import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from dataclasses import replace
from pathlib import Path

import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager
from packaging.requirements import Requirement

from tools import ROOT, colab, kernels, libraries, notebooks, verification
from tools.one_gpu import notebook as one_gpu

ADDRESS = colab.Address.of("https://github.com/OWNER/NAME")
PAGE = "notebooks/data-parallel/lost-write"


OWN_LIBRARY = "import pitfalls; assert pitfalls.__file__.startswith(_folder)"

# Each takes seconds to compress the library.
setup_cell = functools.cache(lambda: colab.setup_cell(None))
one_gpu_notebook = functools.cache(one_gpu.build)


def run_all(notebook, folder, environment=None, last=OWN_LIBRARY, python=None):
    """As a front end that knows no tags: it stops at the first cell whose reply is an error."""
    manager = KernelManager(**kernels.over_unix_sockets())
    python = python or os.environ.get("PITFALLS_COLAB_PYTHON", sys.executable)
    manager._kernel_spec = KernelSpec(argv=[python, "-m", "ipykernel_launcher", "-f", "{connection_file}"])
    manager.start_kernel(cwd=str(folder), env=os.environ | {"PITFALLS_GPUS": "virtual"} | (environment or {}))
    client, shown = manager.client(), []
    client.start_channels()
    try:
        client.wait_for_ready(timeout=120)
        sources = [cell.source for cell in notebooks.code_cells(notebook)]
        for source in [*sources, last]:
            reply = client.execute_interactive(source, timeout=300, output_hook=shown.append)["content"]
            if reply["status"] != "ok":
                raise RuntimeError(f"{reply['ename']}: {reply['evalue']}\nin:\n{source[:300]}")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    return [message["content"]["ename"] for message in shown if message["msg_type"] == "error"]


def intended_errors(page):
    cells = notebooks.code_cells(notebooks.read(ROOT / f"{page}.ipynb"), notebooks.RAISES)
    return [notebooks.error_of(cell.outputs).partition(":")[0] for cell in cells]


def colab_pages():
    everything = [path.relative_to(ROOT).with_suffix("").as_posix() for path in notebooks.paths()]
    return everything if "PITFALLS_COLAB_PYTHON" in os.environ else [PAGE]


@pytest.mark.parametrize("name", colab_pages())
def test_a_copy_shows_each_error_and_reaches_its_end(name, tmp_path):
    notebook = colab.standalone(notebooks.read(ROOT / f"{name}.ipynb"), name, setup_cell(), None)
    assert run_all(notebook, tmp_path, {"TMPDIR": str(tmp_path.parent)}) == intended_errors(name)


@pytest.mark.slow
def test_a_copy_downloads_its_commit_once_the_address_is_known(tmp_path, serve):
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    archive = tmp_path / f"archive/{commit}.tar.gz"
    archive.parent.mkdir()
    subprocess.run(
        ["git", "archive", f"--prefix=NAME-{commit}/", "-o", archive, commit], cwd=ROOT, check=True
    )
    as_github, environment = serve(tmp_path), {"TMPDIR": str(tmp_path), "no_proxy": "127.0.0.1"}
    cell = colab.setup_cell(replace(ADDRESS, repository=as_github))
    assert len(cell) < 6000 and run_all(notebook_of(cell), tmp_path, environment) == []
    archive.unlink()
    with pytest.raises(RuntimeError, match=r"Could not download the book's library from http.*404"):
        run_all(notebook_of(cell), tmp_path, environment)


def bare_python(folder, *names):
    """An environment with links to these packages and what they require. It has no pip, like uv's."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    wanted, seen = list(map(Requirement, names)), set()
    while wanted:
        needed = wanted.pop()
        if needed in seen or needed.name in ("psutil", "cloudpickle"):  # older ipykernels need the first
            continue
        seen.add(needed)
        package = importlib.metadata.distribution(needed.name)
        for top in {path.parts[0] for path in package.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(package.locate_file(top))
        for each in map(Requirement, package.requires or []):
            if not each.marker or any(each.marker.evaluate({"extra": name}) for name in {"", *needed.extras}):
                wanted.append(each)
    return str(folder / "bin/python")


def wheel_again(name, folder):
    package = importlib.metadata.distribution(name)
    with zipfile.ZipFile(folder / f"{name}-{package.version}-py3-none-any.whl", "w") as wheel:
        for path in package.files:
            if path.parts[0] != ".." and path.suffix != ".pyc":
                wheel.write(path.locate(), path)


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    python = bare_python(tmp_path_factory.mktemp("bare") / "venv", "ipykernel", "torch", "matplotlib")
    program = "import importlib.util as u, sys; print([name for name in sys.argv[1:] if u.find_spec(name)])"
    command = [python, "-I", "-c", program, "torch", "psutil", "cloudpickle", "pitfalls", "pip"]
    assert subprocess.check_output(command, text=True) == "['torch']\n"
    return python


def offline(folder):
    return {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(folder), "TMPDIR": str(folder), "PYTHONPATH": ""}


@pytest.mark.slow
def test_a_copy_runs_with_only_jupyter_torch_and_matplotlib(bare, tmp_path_factory):
    name = "notebooks/foundations/gradient-sharing"
    folder = tmp_path_factory.mktemp("w")  # short, as a socket's path must be
    for package in ("psutil", "cloudpickle"):
        wheel_again(package, folder)
    notebook = colab.standalone(notebooks.read(ROOT / f"{name}.ipynb"), name, setup_cell(), None)
    code = "\n".join(cell.source for cell in notebooks.code_cells(notebook)[1:])
    assert all(use in code for use in ("launch(", "%%run_script", "draw("))
    assert run_all(notebook, folder, offline(folder), python=bare) == intended_errors(name)
    assert not list(Path(bare).parents[1].glob("lib/*/site-packages/psutil*"))


def test_a_copy_that_cannot_install_says_what_it_lacks(bare, tmp_path):
    with pytest.raises(RuntimeError, match="needs cloudpickle>=3, psutil>=5, which pip could not install"):
        run_all(notebook_of(setup_cell()), tmp_path, offline(tmp_path), python=bare)


def test_a_copy_does_not_install_torch(tmp_path):
    python = bare_python(tmp_path / "venv", "ipykernel")
    write_wheel(tmp_path, "torch")
    with pytest.raises(RuntimeError, match="Install torch in the environment of"):
        run_all(notebook_of(setup_cell()), tmp_path, offline(tmp_path), python=python)


def test_the_library_does_not_blame_torch_for_a_package_that_is_lacking(bare):
    command = [bare, "-c", "import pitfalls; pitfalls.use_gpus(2)"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "PITFALLS_GPUS": "virtual"}
    errors = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert errors.endswith("ModuleNotFoundError: No module named 'psutil'\n"), errors


def test_a_copy_stops_if_an_intended_error_does_not_come(tmp_path):
    cells = [nbformat.v4.new_code_cell(source) for source in (setup_cell(), "%%expect_error KeyError\npass")]
    with pytest.raises(RuntimeError, match="should raise KeyError, but it did not"):
        run_all(nbformat.v4.new_notebook(cells=cells), tmp_path, {"TMPDIR": str(tmp_path)})


def notebook_of(*sources):
    cells = [nbformat.v4.new_markdown_cell("# Made up"), *map(nbformat.v4.new_code_cell, sources)]
    return nbformat.v4.new_notebook(cells=cells)


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch, numpy\n# import peft", []),
        ("%%run_script\ndef f():\n    import os, lightning.pytorch as pl", ["lightning"]),
        ("from transformers.utils import logging", ["transformers", "accelerate"]),
        ("from torchdata.stateful_dataloader import StatefulDataLoader", ["torchdata"]),
    ],
)
def test_a_copy_asks_for_the_pinned_libraries_that_it_imports(source, names):
    added = notebooks.code_cells(colab.standalone(notebook_of(source), PAGE, "", None))[1:-1]
    asked = re.findall(r'"(\w+)==([\d.]+)"', "".join(cell.source for cell in added))
    assert asked == [(name, libraries.pins()[name]) for name in names]
    assert len(added) == bool(names)


def write_wheel(folder, name, *requirements):
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        fields = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.0"]
        fields += [f"Requires-Dist: {requirement}" for requirement in requirements]
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{name}-1.0.dist-info/METADATA", "\n".join(fields))
        wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")


def test_a_copy_installs_what_is_lacking_but_never_another_torch(tmp_path):
    write_wheel(tmp_path, "toy_trainer", "torch", "toy_helper")
    write_wheel(tmp_path, "toy_helper")
    write_wheel(tmp_path, "toy_antique", "torch==1.0")
    write_wheel(tmp_path, "torch")
    only_these = """
import toy_trainer, toy_helper
added = glob.glob("*.py", root_dir=os.path.dirname(toy_trainer.__file__))
assert sorted(added) == ["toy_helper.py", "toy_trainer.py"]
subprocess.run([sys.executable, "-c", "import toy_trainer"], check=True)"""

    notebook = notebook_of(setup_cell(), colab.libraries_cell({"toy_trainer": "1.0"}))
    assert run_all(notebook, tmp_path, offline(tmp_path), last=only_these) == []
    notebook = notebook_of(setup_cell(), colab.libraries_cell({"toy_antique": "1.0"}))
    with pytest.raises(RuntimeError, match=r"needs toy_antique==1\.0, which pip could not install"):
        run_all(notebook, tmp_path, offline(tmp_path))


def test_the_weekly_workflow_unpins_these_libraries_and_nothing_else():
    (script,) = re.findall(
        r"sed '(.*)' requirements", (ROOT / ".github/workflows/newest-torch.yml").read_text()
    )
    lines = subprocess.check_output(["sed", script, ROOT / "requirements.txt"], text=True).splitlines()
    assert [line for line in lines if re.fullmatch(r"[\w-]+", line)] == list(libraries.pins()) != []


@pytest.mark.slow
def test_the_notebook_for_one_gpu_ends_with_a_record(tmp_path):
    notebook = copy.deepcopy(one_gpu_notebook())
    notebook.cells[2].source = notebook.cells[2].source.replace(
        "OPTIONS = [", 'OPTIONS = ["--rehearse", "ranks: objects", "padded-evaluation", '
    )
    assert run_all(notebook, tmp_path, {"TMPDIR": str(tmp_path.parent), "PYTHONPATH": ""}, last="") == []
    (run,) = verification.load_one_gpu(tmp_path)
    assert (run.programs, run.chapters) == ({"ranks: objects": "passed"}, {"padded-evaluation": "passed"})
    assert (run.real_gpus, run.commit) == ([], verification.commit()) and not run.other_text


@pytest.mark.slow
@pytest.mark.parametrize("has_filters", [True, False], ids=["today", "before Python 3.11.4"])
def test_the_first_cells_unpack_with_or_without_tarfiles_filters(python, tmp_path, has_filters):
    older = """
import tarfile
_extract = tarfile.TarFile.extractall
tarfile.TarFile.extractall = lambda self, path: _extract(self, path, filter=lambda member, _: member)
vars(tarfile).pop("data_filter", None)
"""
    cells = [setup_cell(), notebooks.code_cells(one_gpu_notebook())[0].source]
    for cell in cells:
        program = "" if has_filters else older
        program += f"import IPython; IPython.InteractiveShell.instance()\n{cell}"
        program += "\nimport pathlib; print(len(list(pathlib.Path(_folder).rglob('cli.py'))))"
        (tmp_path / "cell.py").write_text(program)
        result = python("cell.py", env={"TMPDIR": str(tmp_path), "IPYTHONDIR": str(tmp_path)})
        assert result.stdout == "1\n", result.stderr


def links_of(notebook):
    return re.findall(r"\]\(([^)\s]+)", re.sub(r"(?s)```.*?```|`[^`\n]*`", "", notebooks.prose(notebook)))


def test_every_link_of_a_published_copy_leads_to_its_place_on_the_site(site):
    count = 0
    for path in notebooks.paths():
        page = path.relative_to(ROOT).with_suffix("").as_posix()
        for link in links_of(colab.standalone(notebooks.read(path), page, "", ADDRESS)):
            assert link.startswith(("#", "https://", "http://")), page
            if link.startswith("https://owner.github.io/NAME/"):
                name, _, anchor = link.removeprefix("https://owner.github.io/NAME/").partition("#")
                text, count = (site / name).read_text(), count + 1
                assert not anchor or re.search(f"id=[\"']{anchor}[\"']", text), link
    assert count > len(notebooks.paths())


def test_every_link_of_an_unpublished_copy_leads_to_an_anchor_in_it():
    for path in notebooks.paths():
        page = path.relative_to(ROOT).with_suffix("").as_posix()
        saved = colab.standalone(original := notebooks.read(path), page, "", None)
        assert len(links_of(saved)) >= len(links_of(original))
        for link in set(links_of(saved)) - {each for each in links_of(original) if each.startswith("http")}:
            assert f'<a id="{link.removeprefix("#")}"' in notebooks.prose(saved), (page, link)


def test_a_copy_opens_on_its_title_and_folds_what_sets_it_up():
    original = notebooks.read(ROOT / f"{PAGE}.ipynb")
    saved = colab.standalone(original, PAGE, setup_cell(), None)
    assert saved.cells[0].source.startswith("# ") and saved.cells[0].cell_type == "markdown"
    folded = [cell for cell in saved.cells if cell.metadata.get("cellView") == "form"]
    assert [cell.id for cell in folded] == ["setup", *(c.id for c in notebooks.code_cells(original, "setup"))]
    assert all(cell.source.startswith("# @title ") and cell.metadata.jupyter.source_hidden for cell in folded)
    assert max(len(line) for cell in saved.cells for line in cell.source.splitlines()) <= 1000


def test_an_address_that_is_not_githubs_is_refused():
    with pytest.raises(ValueError, match="must look like"):
        colab.Address.of("example")


def test_the_site_has_a_copy_of_each_chapter(site):
    assert '"../colab/one-gpu.ipynb"' in (site / "book/real-gpus.html").read_text()
    assert (site / "colab/one-gpu.ipynb").exists()
    copies = sorted(path.relative_to(site / "colab") for path in site.glob("colab/*/*.ipynb"))
    assert copies == [path.relative_to(ROOT / "notebooks") for path in notebooks.paths()]
    for path in copies:
        prose = "\n".join(cell.source for cell in notebooks.read(site / "colab" / path).cells)
        assert not re.search(r"\]\((?!https?:)[\w./-]+\.(ipynb|md)", prose), path


def test_a_wheel_works_outside_the_checkout(python, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "src", source / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "-o", tmp_path, source], check=True, capture_output=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "installed")
    program = (
        "import pitfalls.catalogue as c, torch; print(c.__file__, len(c.chapters()), torch.ones(1).cuda(1))"
    )
    (tmp_path / "script.py").write_text(program)
    result = python("-m", "pitfalls", "run", "script.py", env={"PYTHONPATH": str(tmp_path / "installed")})
    assert result.stdout.startswith(str(tmp_path / "installed")), result.stderr
    assert result.stdout.endswith(f" {len(notebooks.paths())} tensor([1.], device='cuda:1')\n")
