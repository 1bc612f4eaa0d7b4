"""The plumbing of `make test-one-gpu`, on one virtual GPU and on mocks."""

import ast
import json
import os
import pickle
import socket
import sys
from dataclasses import replace
from pathlib import Path

import nbformat
import psutil
import pytest
import torch

from pitfalls import launch, record
from pitfalls.catalogue import chapters
from pitfalls.child import config
from pitfalls.trace.events import Source
from tools import ROOT, child_environment, colab, libraries, notebooks, verification
from tools.one_gpu import __main__ as one_gpu
from tools.one_gpu import answers, chapter, faults, hangs, privacy, selection, session
from tools.one_gpu.cases import Answer, Case, OutOfTime, Run, in_threads
from tools.one_gpu.processes import Processes
from tools.one_gpu.stages import STAGES, operators
from tools.parity import sides

FIRST_CELL = """
import os, torch, torch.distributed as dist
from pitfalls import launch, use_gpus, virtual_gpus
use_gpus(2)

def total(rank):
    torch.cuda.set_device(rank)
    x = torch.ones(1).cuda()
    dist.all_reduce(x)
    return x.item(), torch.cuda.device_count(), os.environ["LOCAL_RANK"]

assert launch(total, backend="nccl") == [(2, 1, "0")] * 2
print("new words")
"""


def notebook_of(folder, *cells):
    cells = [nbformat.v4.new_code_cell(each) if isinstance(each, str) else each for each in cells]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "a.ipynb")
    return folder / "a.ipynb"


@pytest.mark.slow
def test_a_chapter_is_adapted_says_so_and_never_falls_back(tmp_path):
    falls_back = "with virtual_gpus(2):\n    pass"
    setup = nbformat.v4.new_code_cell(falls_back, metadata={"tags": ["setup"]})
    result = chapter.on_one_gpu(
        notebook_of(tmp_path, FIRST_CELL, setup, falls_back, "1 / 0"), Run(True), tmp_path
    )
    assert list(result.failure) == ["cell 3"] and "never falls back" in result.failure["cell 3"]
    assert result.values["other_text"] == {"cell 1": "new words"}
    assert result.values["adapted"] == [
        "cell 2 was skipped, as it asks for virtual GPUs on any machine",
        "each rank was a machine of its own, with LOCAL_RANK=0",
        "in set_device, the rank's own GPU number meant cuda:0",
        "use_gpus(2) gave one GPU",
    ]


def test_a_chapter_that_ends_its_process_fails_even_with_status_0(tmp_path):
    result = chapter.on_one_gpu(notebook_of(tmp_path, "import os", "os._exit(0)"), Run(True), tmp_path)
    assert "status 0" in result.failure["cell 2"]


@pytest.mark.slow
def test_ranks_on_one_real_gpu_are_different_hosts_to_nccl(python):
    program = """
        import json, os
        from pitfalls import launch
        print(json.dumps(launch(lambda rank: (os.environ["NCCL_HOSTID"], os.environ["NCCL_SOCKET_IFNAME"]))))
    """
    result = python("-c", program, env=config.applied(child_environment(), plugin="tools.one_gpu.plugin"))
    hosts = json.loads(result.stdout)
    assert hosts[0][0] != hosts[1][0] and hosts[0][1] == hosts[1][1] == "lo"


LEAVES_AN_ORPHAN = """
import os, signal
if pid := os.fork():
    print(pid)
else:
    os.setsid()
    signal.pause()
"""


def test_no_process_outlives_its_case(tmp_path):
    with Processes(Run(True), tmp_path) as processes:
        processes.start([sys.executable, "-c", LEAVES_AN_ORPHAN])
        assert processes.wait(300) == [0]
        orphan = psutil.Process(int(processes.output()))
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE


def test_a_case_that_hangs_has_failed_and_one_that_the_deadline_cuts_off_has_not_run(tmp_path):
    with Processes(run := Run(True), tmp_path) as processes:
        processes.start([sys.executable, "-c", "import signal; signal.pause()"])
        assert processes.wait(0) == [None] and "did not end" in processes.accident()["error"]
        run.deadline = 0
        with pytest.raises(OutOfTime):
            processes.wait(300)


def test_a_case_that_raises_does_not_stop_the_next():
    cases = [Case(str(number), {"number": number}) for number in (0, 1)]
    found = in_threads(lambda program, *_: Answer({"x": 1 / program["number"]}), cases, Run(True), 1)
    bad, good = (answer for _, answer in sorted(found, key=lambda pair: pair[0].name))
    assert "ZeroDivisionError" in bad.failure["error"] and good == Answer({"x": 1})


SPOILS = """
import os
OPERATORS = ["crashes", "sound"]
def questions(name, waits):
    yield "first", (lambda: os._exit(9)) if name == "crashes" else lambda: "fine"
"""


@pytest.mark.slow
def test_operators_go_on_in_a_fresh_process_after_a_crash(tmp_path):
    answer = operators.ask({"shared": SPOILS, "names": ["crashes", "sound"]}, Run(False), tmp_path)
    assert answer == Answer({"crashes": {"first": "(it crashed or hung)"}, "sound": {"first": "fine"}})


@pytest.fixture(scope="module")
def everything():
    return session.plan(list(STAGES), [], 1, 1, virtual=False)


def test_the_parts_cover_everything_once_and_the_rest_has_a_reason(everything, monkeypatch):
    for name, stage in STAGES.items():
        monkeypatch.setattr(stage, "cases", lambda virtual, name=name: everything[name])
    parts = [session.plan(list(STAGES), [], part, 3, virtual=False) for part in (1, 2, 3)]
    for stage, cases in everything.items():
        dealt = [case.name for part in parts for case in part.get(stage, []) if not case.obstacle]
        assert sorted(dealt) == sorted({case.name for case in cases if not case.obstacle}) != []
    obstacles = {case.name: case.obstacle for case in everything["chapters"]}
    assert set(obstacles) == {path.stem for path in notebooks.paths()}
    assert not obstacles["unused-parameters"] and "two GPUs" in obstacles["lost-write"]


def test_every_probe_and_planted_fault_is_read_and_is_python(everything):
    count = sum(file.read_text().count("\n== ") for file in ROOT.glob("tools/one_gpu/stages/probes/*.txt"))
    assert len(everything["probes"]) == count
    for case in everything["probes"] + everything["check"]:
        ast.parse(case.program["source"])
    assert {id_ for case in everything["check"] for id_ in case.program["chapters"]} <= set(chapters())


@pytest.mark.parametrize("package", ["src/pitfalls", "tools/one_gpu"])
def test_the_notebook_for_colab_carries_every_file(package):
    paths = [path for path in (ROOT / package).rglob("*.*") if path.suffix not in (".pyc", ".typed")]
    assert {path.relative_to(ROOT).as_posix() for path in paths} == set(colab.sources(ROOT, package))


def test_the_chosen_chapters_need_no_ipython(everything):
    for case in (case for case in everything["chapters"] + everything["beside"] if not case.obstacle):
        for cell in notebooks.code_cells(notebooks.read_plainly(ROOT / case.program["notebook"])):
            if not cell.source.startswith("%%run_script"):
                compile(cell.source, case.name, "exec")


def test_no_chosen_chapter_would_fall_back_to_virtual_gpus(everything):
    for case in (case for case in everything["chapters"] if not case.obstacle):
        for cell in notebooks.code_cells(notebooks.read_plainly(ROOT / case.program["notebook"])):
            assert "virtual_gpus(" not in cell.source or selection.is_skipped(cell), case.name


REPORT = "pitfalls run: Deadlock: rank 0 cannot go on.\n  dist.all_reduce(x)  # call\n"


@pytest.mark.parametrize(
    "function, status, output, passes",
    [
        ("skipped_collective", None, REPORT + "  x.item()  # stands", True),
        ("skipped_collective", None, REPORT, False),
        ("skipped_collective", 1, "Traceback\n  dist.all_reduce(x)  # call\n  x.item()  # stands", False),
        ("late_peer", 0, "", True),
        ("late_peer", 0, REPORT, False),
        ("late_peer", None, "", False),
    ],
)
def test_a_hang_needs_both_its_lines_and_a_sound_job_no_report(function, status, output, passes):
    (job,) = (job for job in hangs.jobs() if job.function == function)
    assert (not job.fault(status, output, virtual=False)) == passes


@pytest.mark.slow
def test_a_hang_is_rehearsed_and_then_ended(tmp_path):
    (job,) = (job for job in hangs.jobs() if job.function == "both_receive_first")
    assert hangs.attempt(job, Run(True), tmp_path) == {}


@pytest.mark.parametrize(
    ("library", "reason"),
    [("absent_library", "absent_library"), ("pytest", "pytest 999.0"), ("json", None)],
    ids=["absent", "too old", "present"],
)
def test_a_chapter_is_left_out_if_its_library_is_missing(tmp_path, monkeypatch, library, reason):
    monkeypatch.setattr(libraries, "pins", lambda: {"pytest": "999.0.1"})
    obstacle = selection.obstacle(notebook_of(tmp_path, f"import {library}\nuse_gpus(2)\nlaunch(main)"))
    assert obstacle == (f"this machine lacks {reason}" if reason else "")


def test_a_job_is_left_out_if_its_library_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning", None)
    obstacles = {case.name.partition(":")[0]: case.obstacle for case in faults.cases() if case.obstacle}
    assert obstacles["Lightning"] == "this machine lacks lightning" and "FSDP" not in obstacles


def test_it_needs_a_real_gpu_and_a_virtual_one_will_not_do(tmp_path, capsys):
    with config.changed(gpus=1), pytest.raises(SystemExit, match="2"):
        one_gpu.main(["--stage=doctor", f"--write-record={tmp_path}"])
    assert "never falls back" in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments", ["--part=3/2", "--part=0/2", "--limit=0", "--stage=nonsense", "--stage=parity nonsense"]
)
def test_a_wrong_call_is_refused(arguments):
    with pytest.raises(SystemExit, match="2"):
        one_gpu.main([*arguments.split(), "--rehearse"])


class MockGpu:
    """Runs the command on three cases. On this mock of a real GPU, the programs in `answers` differ."""

    def __init__(self, folder, monkeypatch, everything):
        self.folder, self.asked, self.answers = folder, [], {}
        setting = dict.fromkeys(["date", "commit", "python", "torch", "cuda", "machine"], "1")
        monkeypatch.setattr(
            verification, "describe_torch", lambda real: setting | {"real_gpus": ["Mock"] * 8 * real}
        )
        monkeypatch.setattr(chapter, "on_one_gpu", self._chapter)
        monkeypatch.setattr(sides, "stream", self._stream)
        self.cases = {
            name: [case for case in cases if case.name in ("ask: numpy", "ranks: objects", "rendezvous")]
            for name, cases in everything.items()
        } | {"beside": []}
        for name, stage in STAGES.items():
            monkeypatch.setattr(stage, "cases", lambda virtual, name=name: self.cases[name])

    def _chapter(self, path, run, folder):
        self.asked.append(path.stem)
        return Answer({})

    def _stream(self, programs, gpus, *, virtual, **options):
        given = {} if virtual else {session.SHARING.name: "([2.0, 2.0], (2, 28, 9))"} | self.answers
        for program in programs:
            if isinstance(text := given.get(program.name, "same"), BaseException):
                raise text
            self.asked += [program.name] * (not virtual and program != session.SHARING)
            yield program.name, sides.Outcome(text, "")

    def __call__(self, *arguments):
        self.asked = []
        status = one_gpu.main([*arguments, f"--write-record={self.folder}"])
        return status, verification.load_one_gpu(self.folder)[-1]


@pytest.fixture
def mock_gpu(monkeypatch, tmp_path, everything):
    return MockGpu(tmp_path, monkeypatch, everything)


def test_a_difference_on_the_real_gpu_goes_into_both_records(mock_gpu, tmp_path):
    assert mock_gpu()[0] == 0
    mock_gpu.answers = {"ranks: objects": "something else"}
    status, run = mock_gpu()
    assert (status, run.real_gpus, run.nccl, run.chapters) == (
        1,
        ["Mock"],
        "2.28.9",
        {"rendezvous": "passed"},
    )
    assert run.programs == {"ask: numpy": "passed", "ranks: objects": "failed"}
    assert run.failures["ranks: objects"]["real"] == "something else"
    (whole,) = answers.from_hardware(tmp_path).values()
    entry = whole.stages["parity"]["ranks: objects"]
    assert entry.values == {"outcome": "something else"} and "def start_nccl" in entry.program["shared"]


@pytest.mark.parametrize("refusal", ["DistBackendError", ChildProcessError()])
def test_if_nccl_refuses_to_share_the_gpu_nothing_with_ranks_counts_as_run(mock_gpu, refusal):
    mock_gpu.answers = {session.SHARING.name: refusal}
    status, run = mock_gpu()
    assert (status, list(run.failures), run.chapters) == (
        1,
        [session.SHARING.name],
        {"rendezvous": "not run"},
    )
    assert run.programs == {"ask: numpy": "passed", "ranks: objects": "not run"}


@pytest.mark.parametrize(
    "accident, chapter", [(KeyboardInterrupt(), "not run"), (ChildProcessError(), "passed")]
)
def test_a_run_that_breaks_off_keeps_what_it_has_and_is_continued(mock_gpu, tmp_path, accident, chapter):
    mock_gpu.answers = {"ranks: objects": accident}
    status, run = mock_gpu()
    assert (status, run.chapters) == (1, {"rendezvous": chapter})
    assert run.programs == {"ask: numpy": "passed", "ranks: objects": "not run"}
    mock_gpu.answers = {}
    status, run = mock_gpu(f"--continue={tmp_path}")
    assert mock_gpu.asked == ["ranks: objects", *["rendezvous"] * (chapter == "not run")]
    assert status == 0 and set(run.programs.values()) == {"passed"}


def test_continuing_asks_again_only_what_has_changed_or_is_named(mock_gpu, tmp_path):
    mock_gpu()
    mock_gpu.cases["chapters"] = [
        replace(each, program=each.program | {"digest": "new"}) for each in mock_gpu.cases["chapters"]
    ]
    for words, asked in ([], ["rendezvous"]), ([], []), (["numpy"], ["ask: numpy"]):
        mock_gpu(*words, f"--continue={tmp_path}")
        assert mock_gpu.asked == asked


def test_a_stage_that_is_run_alone_keeps_the_files_other_answers(mock_gpu, tmp_path):
    mock_gpu("--stage=parity")
    _, run = mock_gpu("--stage=chapters")
    (whole,) = answers.load(tmp_path).values()
    assert list(whole.stages) == ["parity", "chapters"] and run.only == ["chapters"]


def test_a_stage_that_has_had_its_ration_waits_for_the_others(mock_gpu, monkeypatch):
    monkeypatch.setattr(STAGES["parity"], "SECONDS", 0)
    mock_gpu()
    assert mock_gpu.asked == ["rendezvous", "ask: numpy", "ranks: objects"]


def test_a_rehearsal_is_not_continued_on_a_real_gpu(mock_gpu, tmp_path):
    mock_gpu("--rehearse")
    assert answers.from_hardware(tmp_path) == {}
    mock_gpu(f"--continue={tmp_path}")
    assert len(mock_gpu.asked) == 3


def test_a_record_that_lists_a_virtual_gpu_is_refused(mock_gpu, tmp_path):
    mock_gpu()
    (path,) = tmp_path.glob("one-gpu-*")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"real_gpus": ["Virtual GPU"]}))
    with pytest.raises(ValueError, match="lists a virtual GPU"):
        verification.load_one_gpu(tmp_path)


def test_a_record_cannot_unpack_a_file_outside_its_folder(tmp_path):
    with pytest.raises(ValueError, match="outside its folder"):
        answers.Entry({}, "abc", {}, {}, answers.pack({"../a": b""})).unpack(tmp_path / "inside")


@pytest.fixture
def machine_named(monkeypatch):
    def name(host):
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        monkeypatch.setattr(Path, "home", lambda: Path("/home/ada"))
        monkeypatch.setattr(privacy, "_addresses", lambda: ["10.1.2.3"])
        privacy._rules.cache_clear()

    yield name
    privacy._rules.cache_clear()


@pytest.mark.parametrize("host", ["gpu-17", "gpu-17.lab.example", "cuda"])
def test_a_record_has_no_host_address_or_home(machine_named, host):
    machine_named(host)
    log = f"{host}:12:34 [0] NCCL INFO 10.1.2.3<0>\n  host      : {host}\n/home/ada/a.py on cuda:0, a.cuda.b"
    dump = {"frames": [{"filename": "/home/ada/env/lib/python3.12/site-packages/torch/a.py"}], "id": 7}
    answer = Answer({"hosts": [host]}, {"log": log}, {"log": log.encode(), "dump": pickle.dumps(dump)})
    entry = answers.Entry.of(Case("a", {}), answer, "abc")
    clean = "host0:12:34 [0] NCCL INFO 192.0.2.1<0>\n  host      : host0\n/user/a.py on cuda:0, a.cuda.b"
    assert (entry.values, entry.failure, entry.files()["log"]) == (
        {"hosts": ["host0"]},
        {"log": clean},
        clean.encode(),
    )
    frames = [{"filename": "/venv/lib/python3.12/site-packages/torch/a.py"}]
    assert pickle.loads(entry.files()["dump"]) == dump | {"frames": frames}


# As for a real GPU, the engine works in a thread with no Python frames. The shim passes for library code.
IN_ITS_OWN_THREAD = """
import _thread, functools, operator, types
engine = torch.autograd.Variable._execution_engine

def run_backward(*args, **kwargs):
    (done := _thread.allocate_lock()).acquire()
    calls = [functools.partial(engine.run_backward, *args, **kwargs), done.release]
    _thread.start_new_thread(list, (map(operator.call, calls),))
    done.acquire()

torch.autograd.Variable._execution_engine = types.SimpleNamespace(run_backward=run_backward)
"""


def test_a_collective_from_autograds_own_thread_belongs_to_backward():
    def step(rank):
        net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        exec(compile(IN_ITS_OWN_THREAD, os.__file__, "exec"), {"torch": torch})
        net(torch.ones(1)).backward()

    with record() as run:
        launch(step, world_size=1)
    last = run.collectives[-1]
    assert (last.name, last.source, last.stack[-1].function) == ("all_reduce", Source.BACKWARD, "step")
