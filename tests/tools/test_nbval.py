"""nbval can fail: each mutation of a chapter turns the run red, for its own reason."""

import re
import signal
import subprocess
import sys

import nbformat
import pytest

from pitfalls.catalogue import chapters
from tools import ROOT, kernels, notebook_rules, notebooks, outputs, refresh, verification

CHAPTER = ROOT / "notebooks/data-parallel/stranded-tensor.ipynb"

# name: (text to find in a code cell, what to put there, what the report must say)
MUTATIONS = {
    "stops raising": ("device_ids=[0, 1]", "device_ids=[0]", "Missing output fields"),
    "raises something else": ("    net(a, b)\n", "    net(a)\n", "mismatch 'e"),
    "another replica and device": (
        "[1.0, 0.5, 0.25]).cuda()",
        "[1.0, 0.5, 0.25]).cpu()",
        "Cell outputs differ|exception",
    ),
    "changed number": ("torch.randn(2, 6, 4)", "torch.randn(2, 8, 4)", "mismatch 'text/plain'"),
    "broken fix": (" importance = torch.tensor([1.0", " importance = torch.tensor([2.0", "not close"),
}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """One run over all the mutants, and an unchanged control. Each is cut after its first fix, for speed."""
    folder = tmp_path_factory.mktemp("mutants")
    for name, (old, new, _) in (MUTATIONS | {"control": ("", "", "")}).items():
        notebook = notebooks.read(CHAPTER)
        del notebook.cells[notebook.cells.index(notebooks.code_cells(notebook, "fixed")[0]) + 1 :]
        cell = next(cell for cell in notebooks.code_cells(notebook) if old in cell.source + "\n")
        cell.source = (cell.source + "\n").replace(old, new)
        nbformat.write(notebook, folder / f"{name.replace(' ', '-')}.ipynb")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "tools.nbval_plugin",
        "--noconftest",
        "--color=no",
        "--nbval",
    ]
    command += [folder, "--write-record", folder]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    return result, verification.load(folder)[0]


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_turns_the_run_red(report, name):
    result, record = report
    stem = name.replace(" ", "-")
    assert result.returncode == 1 and record.chapters[stem] == "failed"
    first_failure = re.search(
        rf"(?s)_ \S*{stem}\.ipynb::Cell \d+ _(.*?)\n(?:_+ \S+ipynb|=====+ short)", result.stdout
    )
    assert re.search(MUTATIONS[name][2], first_failure[1])


def test_the_control_passes_and_its_record_claims_no_real_gpu(report):
    _, record = report
    assert (record.chapters["control"], record.real_gpus, record.exact_outputs) == ("passed", [], True)


def test_two_real_gpus_skip_a_chapter_that_needs_four(python):
    program = """
        import pytest, tools.verification
        tools.verification.describe_torch = lambda real: {"real_gpus": ["a", "b"]}
        chapters = ["notebooks/ddp/global-batch-size.ipynb", "notebooks/ddp/mean-of-means.ipynb"]
        pytest.main(["--nbval", "--collect-only", "-qrs", *chapters])
    """
    listed = python("-c", program, cwd=ROOT, env={"PITFALLS_GPUS": "real"}).stdout
    assert "global-batch-size needs 4 GPUs" in listed and "global-batch-size.ipynb::" not in listed
    assert "mean-of-means.ipynb::" in listed


def test_a_kernel_starts_though_another_process_takes_every_port_that_is_picked(python, tmp_path):
    cell = nbformat.v4.new_code_cell("pass", execution_count=1)
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), tmp_path / "one.ipynb")
    program = """
        import socket, sys, pytest
        from jupyter_client.connect import LocalPortCache
        taken = socket.create_server(("127.0.0.1", 0))
        LocalPortCache.find_available_port = lambda *_: taken.getsockname()[1]
        pytest.main(["-p", "tools.nbval_plugin", "--noconftest", "--nbval", "-k", "Cell", sys.argv[1]])
    """
    assert "1 passed" in python("-c", program, tmp_path, cwd=ROOT).stdout


def test_a_dead_kernel_can_be_signalled_as_a_finished_popen_can():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        kernel = kernels._Kernel(process.pid)
    kernel.send_signal(signal.SIGINT)
    assert kernel.poll() is not None


def test_lax_mode_is_refused(python):
    result = python("-m", "pytest", "--nbval-lax", "notebooks", cwd=ROOT)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR and "compares no outputs" in result.stderr


def another_picture(cell):
    other = notebooks.read(ROOT / "notebooks/data-parallel/lost-write.ipynb")
    cell.outputs[0].data["image/png"] = refresh._pictures(other)[0]["image/png"]


def stream(text):
    return nbformat.v4.new_output("stream", name="stdout", text=text)


@pytest.mark.parametrize(
    "containing, change, problem",
    [
        (
            "[0, 1]",
            lambda cell: cell.metadata.tags.append("nbval-ignore-output"),
            "has the tag nbval-ignore-output",
        ),
        (
            "[0, 1]",
            lambda cell: cell.update(source="# NBVAL_SKIP\n" + cell.source),
            "switches nbval's checks off",
        ),
        ("[0, 1]", lambda cell: cell.update(execution_count=None, outputs=[]), "was not run"),
        ("[0, 1]", lambda cell: cell.update(outputs=[]), "if it raises, and only then"),
        ("[0, 1]", lambda cell: cell.outputs[-1].update(ename="KeyboardInterrupt"), "was interrupted"),
        ("[0, 1]", lambda cell: cell.outputs[-1].update(evalue="something else"), "matches none of `errors`"),
        ("draw(", another_picture, "does not vouch for"),
        (
            "use_gpus(",
            lambda cell: cell.outputs.append(stream("Traceback (most recent call last):")),
            "crashed child",
        ),
        (
            "use_gpus(",
            lambda cell: cell.outputs.append(stream("/home/me/site-packages/x.py")),
            "path of the machine",
        ),
        ("use_gpus(", lambda cell: cell.update(source="%%run_script\nundefined"), "fails ruff"),
        ("class Buffered", lambda cell: cell.update(source="pass"), "must assert something"),
        ("verdict()", lambda cell: cell.update(outputs=[stream("✓ Right.")]), "does not reject the unsolved"),
        ("class Positions", lambda cell: cell.update(source="pass"), "does not match the exercise"),
    ],
)
def test_the_rules_close_each_wrong_pass(containing, change, problem):
    notebook = notebooks.read(CHAPTER)
    change(next(cell for cell in notebooks.code_cells(notebook) if containing in cell.source))
    assert problem in "\n".join(notebook_rules.problems(notebook, chapters()["stranded-tensor"]))


def test_the_sanitiser_ignores_what_varies_when_a_spawn_fails():
    def sanitised(line, source, address, name="<lambda>"):
        frame = f'  File "<frozen runpy>", line {line}, in run_path\n{source}'
        return outputs.apply(outputs.SANITISERS, f"{frame}Can't pickle <function {name} at {address}>")

    assert sanitised(291, "", "0x7f01") == sanitised(287, "    run()\n    ~~~^^\n", "0x7fa2")
    assert sanitised(291, "", "0x7f01") != sanitised(291, "", "0x7f01", "scale")


def test_the_sanitiser_ignores_a_leaked_semaphore_only_if_it_was_already_removed():
    warning = "resource_tracker.py:254: UserWarning: resource_tracker: {}\n  warnings.warn(text)\n"
    leak = warning.format("There appear to be 1 leaked semaphore objects to clean up at shutdown")
    removed = warning.format("'/mp-l71qrjvc': [Errno 2] No such file or directory")
    assert outputs.apply(outputs.SANITISERS, f"before\n{leak}{removed}after\n") == "before\nafter\n"
    assert outputs.apply(outputs.SANITISERS, leak) == leak


def test_the_sanitiser_ignores_the_frame_of_a_list_comprehension():
    frame = '  File "fetch.py", line 54, in {}\n    [data[i] for i in batch]\n'
    old, new = frame.format("fetch") + frame.format("<listcomp>"), frame.format("fetch")
    assert outputs.apply(outputs.SANITISERS, old) == outputs.apply(outputs.SANITISERS, new)


@pytest.mark.parametrize(
    "line",
    [
        "torch.cuda.set_device({})",
        "x.cuda({})",
        "x.to(\n    {}, non_blocking=True\n)",
        "torch.device('cuda', {})",
        "x.to(f'cuda:{{{}}}')",
        "DDP(model, device_ids=[{}])",
        "torch.ones(1, device={})",
    ],
)
def test_a_fix_may_not_use_the_global_rank_as_a_gpu(line):
    def is_refused(number, tag="fixed"):
        source = f"{line.format(number)}  # not set_device(rank)\nassert x"
        cell = nbformat.v4.new_code_cell(source, execution_count=1, metadata={"tags": [tag]})
        found = notebook_rules.problems(nbformat.v4.new_notebook(cells=[cell]), None)
        return "uses the global rank" in "".join(found)

    assert all(map(is_refused, ["rank", "dist.get_rank()", 'int(os.environ["RANK"])']))
    assert not any(map(is_refused, ["local_rank", "rank % gpus", 'int(os.environ["LOCAL_RANK"])']))
    assert not is_refused("rank", "broken")


def test_the_sanitiser_is_narrow():
    error = notebooks.error_of(notebooks.code_cells(notebooks.read(CHAPTER), "broken")[0].outputs)

    def is_noticed(old, new):
        assert old in error
        return outputs.apply(outputs.SANITISERS, error.replace(old, new)) != outputs.apply(
            outputs.SANITISERS, error
        )

    for old, new in [
        ("replica 1", "replica 0"),
        ("device 1", "device 0"),
        ("cuda:0!", "cpu!"),
        ("RuntimeError", "TypeError"),
        ("two", "2"),
        ("in forward", "in other"),
    ]:
        assert is_noticed(old, new), old
    for old, new in [
        ("<cell>", "/tmp/ipykernel_12/345.py"),
        ('"torch/', '"/a/site-packages/torch/'),
        ("line 9", "line 10"),
    ]:
        assert not is_noticed(old, new), old


@pytest.mark.slow
def test_refresh_changes_nothing_when_nothing_changed(tmp_path):
    path = tmp_path / CHAPTER.name
    path.write_bytes(CHAPTER.read_bytes())
    refresh.main([str(path)])  # another Python version words its tracebacks differently
    first = path.read_bytes()
    assert not refresh.refresh(path) and path.read_bytes() == first


@pytest.mark.parametrize("source, tags", [("1 / 0", []), ("1 / 1", [notebooks.RAISES])])
def test_refresh_leaves_a_failing_notebook_untouched(tmp_path, source, tags):
    path = tmp_path / "failing.ipynb"
    cells = [
        nbformat.v4.new_code_cell("print(1)"),
        nbformat.v4.new_code_cell(source, metadata={"tags": tags}),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    before = path.read_bytes()
    assert refresh.main([str(path)]) == 1 and path.read_bytes() == before
