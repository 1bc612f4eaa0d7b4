"""A checked job leaves the files as they were."""

import errno
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from pitfalls.jobs import files
from pitfalls.jobs.files import originals
from pitfalls.jobs.files.inotify import Inotify
from pitfalls.jobs.files.journal import Journal
from pitfalls.jobs.files.seccomp import Seccomp
from tests.jobs.watching import python, shell, snapshot, watch
from tests.processes import eventually, is_running


def refuse(*_, **__):
    raise OSError(errno.EPERM, "not here")


@pytest.fixture
def everything(tmp_path, monkeypatch):
    """A home, a project that is the working folder, and another disk's folder."""
    for name in ("best.pt", "train.log", "out/step-1/model.pt", "out/step-1/optimizer.pt", "../disk/last.pt"):
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"old {path.name}\n")
    (tmp_path / "project/out/latest").symlink_to("step-1")
    (tmp_path / "project/elsewhere").symlink_to("../disk")
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path


@pytest.fixture
def seccomp():
    try:
        Seccomp(Journal()).close()
    except OSError as error:
        pytest.skip(f"no seccomp: {error}")


@pytest.fixture(params=["seccomp", "no hard links", "hooks"])
def any_system(request, monkeypatch):
    if request.param == "hooks":
        monkeypatch.setattr(files, "Seccomp", refuse)
    else:
        request.getfixturevalue("seccomp")
    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse)


def undone(folder, command, status=0):
    before = snapshot(folder)
    with files.protected() as protection:
        ending = watch(command)
        assert ending.status == status, ending.output
        assert snapshot(folder) != before
    assert snapshot(folder) == before
    return " ".join(protection.notes)


PYTHON = {
    "overwrite": "P('best.pt').write_text('new'); assert P('best.pt').read_text() == 'new'",
    "append": "open('best.pt', 'a').write('x'); assert P('best.pt').read_text() == 'old best.pt\\nx'",
    "in place": "open('best.pt', 'r+').write('NEW'); assert P('best.pt').read_text() == 'NEW best.pt\\n'",
    "truncate": "os.truncate('best.pt', 1)",
    "atomic save": "[(P('tmp').write_text(str(n)), os.replace('tmp', 'best.pt')) for n in range(3)]",
    "rotate": "os.rename('best.pt', 'best.bak'); open('best.bak', 'a').write('x'); P('best.pt').touch()",
    "new folders": "os.makedirs('runs/a/b'); P('runs/a/b/c.pt').write_text('new')",
    "start afresh": "shutil.rmtree('out'); os.mkdir('out'); P('out/step-1').write_text('now a file')",
    "rename a folder": "os.rename('out', 'bak'); P('bak/step-1/model.pt').write_text('x'); os.mkdir('out')",
    "publish a folder": (
        "os.mkdir('tmp'); P('tmp/model.pt').write_text('x'); shutil.rmtree('out/step-1');"
        "os.rename('tmp', 'out/step-1')"
    ),
    "through links": "P('elsewhere/last.pt').write_text('x'); P('out/latest/model.pt').write_text('x')",
    "relink": "os.remove('out/latest'); os.symlink('step-2', 'out/latest')",
    "link for a folder": "P('out/last.pt').touch(); shutil.rmtree('out'); os.symlink('../disk', 'out')",
    "copy with times": "shutil.copy2('train.log', 'best.pt'); shutil.copytree('out', 'again', symlinks=True)",
    "attributes": "os.chmod('best.pt', 0o400); os.utime('train.log', (1, 1)); os.chmod('out', 0o700)",
    "read-only folders": "os.mkdir('a'); P('a/b').touch(); os.chmod('a', 0o500); os.chmod('out', 0o500)",
    "home": "P.home().joinpath('.cache/mine').mkdir(parents=True); os.chdir('..'); os.remove('disk/last.pt')",
    "sqlite": "import sqlite3; c = sqlite3.connect('runs.db'); c.execute('create table t(x)'); c.commit()",
    "odd names": "P('a\\nb \\udcff').write_text('x'); os.rename('best.pt', b'\\xfe')",
}


@pytest.mark.parametrize("name", PYTHON)
def test_pythons_changes_are_undone(everything, any_system, name):
    undone(everything, python(f"import os, shutil; from pathlib import Path as P; {PYTHON[name]}"))


@pytest.mark.parametrize(
    "script",
    ["rm -rf out best.pt", "mv out ../disk; mv train.log best.pt", "mkdir -p a/b; cp -r out best.pt a"],
)
def test_a_shells_commands_are_undone(everything, any_system, script):
    undone(everything, shell(script))


@pytest.mark.parametrize(
    "script",
    [
        "echo new > best.pt; echo more >> train.log; sed -i s/old/new/ ../disk/last.pt; touch out/*/*.pt",
        "ln best.pt twin; echo new > twin; find out -name '*.pt' -delete; mkfifo pipe; rm pipe",
        "{ echo a; echo b > /dev/stdout; echo c >> /dev/fd/1; } > best.pt",
        "env -i /bin/rm best.pt; tar cf all.tar out; rm -r out; tar xf all.tar",
    ],
)
def test_any_programs_changes_are_undone(everything, seccomp, script):
    undone(everything, shell(script))


def test_compiled_writers_are_undone(everything, any_system):
    source = """
        import importlib.util, torch
        torch.save(torch.ones(2), "best.pt")
        assert torch.load("best.pt").sum() == 2
        if importlib.util.find_spec("safetensors"):
            from safetensors.torch import save_file
            save_file({"a": torch.ones(2)}, "../disk/last.pt")
    """
    assert "put back" in undone(everything, python(source))


def test_processes_that_race_for_a_file_are_all_the_jobs(everything, seccomp):
    race = "for n in $(seq 30); do echo $n > tmp; mv tmp best.pt || :; echo $n >> train.log; done"
    undone(everything, shell(f"({race}) & ({race}) & wait"))


def test_a_file_that_one_rank_moves_as_another_opens_it_is_the_jobs(everything, seccomp, monkeypatch):
    before, journal, access = snapshot(everything), Journal(), os.access
    opening = ("open", os.path.abspath("tmp"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)

    def move():
        if os.path.exists("tmp"):
            os.rename("tmp", "best.pt")

    with closing(Inotify()) as journal.inotify:
        journal.before(*opening)
        Path("tmp").write_text("rank 0")
        journal.before("rename", os.path.abspath("tmp"), os.path.abspath("best.pt"))
        with monkeypatch.context() as patches:  # the move comes after the journal has seen the file
            patches.setattr(os, "access", lambda *args: move() or access(*args))
            journal.before(*opening)
        move()
        Path("tmp").write_text("rank 1")
        journal.catch_up()
    assert not journal.restore().shared and snapshot(everything) == before


@pytest.mark.parametrize("call, names", [(os.rename, ["tmp", "best.pt"]), (os.remove, ["tmp"])])
def test_a_call_on_a_file_that_has_gone_cannot_meet_another_ranks_new_one(everything, seccomp, call, names):
    before, journal = snapshot(everything), Journal()
    tmp, best = os.path.abspath("tmp"), os.path.abspath("best.pt")

    def save(text):
        journal.before("open", tmp, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        Path(tmp).write_text(text)

    with closing(Inotify()) as journal.inotify:
        save("rank 0")
        journal.before("rename", tmp, best)
        os.rename(tmp, best)
        with pytest.raises(FileNotFoundError):
            journal.before(call.__name__, *map(os.path.abspath, names))
            save("rank 2")  # before rank 1's call, if that is let through
            call(*names)
        save("rank 2")
        journal.catch_up()
    assert not journal.restore().shared and not journal.refused and snapshot(everything) == before


def test_the_original_is_kept_when_a_file_appears_just_in_time_to_be_moved_over_it(everything, seccomp):
    journal = Journal()
    with closing(Inotify()) as journal.inotify:
        journal.before("rename", os.path.abspath("tmp"), os.path.abspath("best.pt"))
        Path("tmp").write_text("new")
        os.rename("tmp", "best.pt")
        journal.catch_up()
    assert [Path(place).read_text() for place in journal.restore().kept] == ["old best.pt\n"]


def test_a_killed_job_is_undone(everything, any_system):
    source = "import os; f = open('best.pt', 'w'); f.write('half'); f.flush(); os.kill(os.getpid(), 9)"
    assert "put back `best.pt`" in undone(everything, python(source), status=-9)


def test_no_process_outlives_the_block(everything, seccomp):
    script = (
        "setsid sh -c 'echo $$ > pid; while :; do echo x >> train.log; done' & until [ -s pid ]; do :; done"
    )
    before = snapshot(everything)
    with files.protected():
        assert watch(shell(f"{script}; exit 1")).status == 1
        assert not is_running(int(Path("pid").read_text()))
    assert snapshot(everything) == before


def test_a_second_job_finds_the_firsts_files(everything, any_system):
    before = snapshot(everything)
    with files.protected():
        watch(python("open('best.pt', 'w').write('A')"))
        assert watch(python("print(open('best.pt').read())")).output == "A\n"
    assert snapshot(everything) == before


def test_keep_leaves_everything(everything):
    with files.protected(keep=True) as protection:
        watch(shell("echo new > best.pt; rm -r out"))
    assert Path("best.pt").read_text() == "new\n" and not Path("out").exists() and not protection.notes


def test_caches_stay(everything, any_system, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(everything))  # too wide to be believed
    with files.protected():
        watch(shell("mkdir -p ~/.cache/huggingface; cp best.pt ~/.cache/huggingface; cp best.pt new.pt"))
    assert (everything / "home/.cache/huggingface/best.pt").exists() and not Path("new.pt").exists()


def test_nothing_is_copied_to_overwrite_or_delete_a_file(everything, seccomp, monkeypatch):
    monkeypatch.setattr(originals, "copy", refuse)
    inode = os.stat("best.pt").st_ino
    undone(everything, shell("echo new > best.pt; mv out bak; rm -r bak"))
    assert os.stat("best.pt").st_ino == inode


def test_a_copy_keeps_holes(tmp_path):
    with open(tmp_path / "sparse", "wb") as file:
        os.pwrite(file.fileno(), b"data", 1 << 20)
        file.truncate(1 << 26)
    originals.copy(str(tmp_path / "sparse"), str(tmp_path / "copy"))
    assert (tmp_path / "copy").read_bytes() == (tmp_path / "sparse").read_bytes()
    assert (tmp_path / "copy").stat().st_blocks <= 2 * (tmp_path / "sparse").stat().st_blocks


def test_a_change_that_cannot_be_undone_is_refused(everything, any_system, monkeypatch):
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(originals, "copy", refuse)
    before = snapshot(everything)
    with files.protected() as protection:
        assert "PermissionError" in watch(python("open('best.pt', 'w')")).output
    assert snapshot(everything) == before and "not allowed to change `best.pt`" in protection.notes[0]


def test_without_seccomp_a_note_says_what_is_not_covered(everything, monkeypatch):
    monkeypatch.setattr(files, "Seccomp", refuse)
    assert "other compiled code" in undone(everything, shell("rm best.pt"))


def beside(script, meanwhile):
    """Calls `meanwhile` here, as another process, once the job has run `script`. Returns the notes."""

    def has_enough():
        return Path("ready").exists() and (meanwhile(), True)[1]

    with files.protected() as protection:
        watch(shell(f"{script}; touch ready; exec sleep 600"), until=has_enough)
    return " ".join(protection.notes)


def test_anothers_files_stay(everything, any_system):
    def meanwhile():
        Path("train.log").write_text("real")
        Path("new/real.pt").write_text("real")

    beside("mkdir new; cp best.pt new; rm best.pt", meanwhile)
    assert Path("train.log").read_text() == "real" and os.listdir("new") == ["real.pt"]
    assert Path("best.pt").read_text() == "old best.pt\n"


@pytest.mark.parametrize("script", ["echo job > best.pt", "exec 3> best.pt", "rm best.pt"])
@pytest.mark.parametrize("other", ["echo real > best.pt", "echo real > tmp; mv tmp best.pt"])
def test_anothers_later_write_stays_and_the_original_is_kept(everything, seccomp, script, other):
    notes = beside(script, lambda: subprocess.run(shell(other), check=True))
    assert Path("best.pt").read_text() == "real\n" and "Another process wrote `best.pt`" in notes
    (folder,) = (everything / "home").iterdir()
    assert str(folder) in notes and (folder / "1").read_text() == "old best.pt\n"
    assert f"1\t{everything.resolve()}/project/best.pt" in (folder / "README.txt").read_text()


def test_without_seccomp_anothers_later_write_stays_too(everything):
    journal = Journal()
    journal.before("open", os.path.abspath("best.pt"), os.O_WRONLY | os.O_TRUNC)
    Path("best.pt").write_text("job")
    journal.settle(set)
    journal.settle(set)
    Path("best.pt").write_text("another")
    assert journal.restore().shared == [os.path.abspath("best.pt")]
    assert Path("best.pt").read_text() == "another"


def test_anothers_write_between_two_of_the_jobs_is_what_comes_back(everything, seccomp):
    with files.protected():
        watch(shell("echo A > best.pt"))
        Path("best.pt").write_text("real")
        watch(shell("echo B > best.pt"))
    assert Path("best.pt").read_text() == "real"


@pytest.mark.parametrize("script", ["echo job >> train.log", "echo job > train.log", "mv train.log old.log"])
def test_a_real_runs_open_log_gets_its_own_lines_only(everything, seccomp, script):
    with open("train.log", "a", buffering=1) as log:
        beside(script, lambda: log.write("during\n"))
        log.write("after\n")
    assert Path("train.log").read_text() == "old train.log\nduring\nafter\n" and not Path("old.log").exists()


def test_a_database_that_another_has_open_is_left_and_named(everything, seccomp):
    with closing(sqlite3.connect("runs.db", isolation_level=None)) as real:
        real.execute("create table t(x)")
        with files.protected() as protection:
            watch(python("import sqlite3; sqlite3.connect('runs.db').execute('select * from t')"))
            real.execute("insert into t values (1)")
        assert real.execute("select * from t").fetchall() == [(1,)] and "`runs.db`" in protection.notes[0]


def hear_signals():
    """A suite that is started in the background, or under nohup, passes these on as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def checking(everything):
    """`pitfalls check`, once its job has done its damage. Also gives the files from before."""
    before = snapshot(everything)
    source = "import os, time; open('best.pt', 'w').close(); os.remove('train.log'); print(flush=True)"
    command = [sys.executable, "-m", "pitfalls", "check", *python(f"{source}; time.sleep(600)")]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, preexec_fn=hear_signals, **pipes) as process:
        process.stdout.readline()
        yield process, before
        process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_check_puts_files_back_and_is_no_pass(everything, checking, number):
    process, before = checking
    assert eventually(lambda: len(psutil.Process(process.pid).children()) == 3)  # signals are being passed on
    process.send_signal(number)
    output = "".join(process.communicate())
    assert "put back `best.pt`, `train.log`" in output and process.returncode
    assert f"interrupted by {number.name}" in output
    assert snapshot(everything) == before


def test_a_killed_checks_helper_puts_files_back(everything, checking):
    process, before = checking
    family = psutil.Process(process.pid).children()
    process.kill()
    assert eventually(lambda: not any(is_running(each.pid) for each in family))
    assert snapshot(everything) == before


def test_the_next_check_finishes_for_one_that_was_killed_with_its_helper(everything, seccomp, checking):
    process, before = checking
    assert str(everything.resolve() / "home" / originals.PREFIX) in process.stderr.readline()
    journal = next((everything / "home").glob("*/journal"))
    assert eventually(lambda: '"left": null' not in journal.read_text().splitlines()[-1])
    for each in psutil.Process(process.pid).children():
        each.suspend()
    family = psutil.Process(process.pid).children()
    process.kill()
    process.wait()
    for each in family:
        each.kill()
    assert not Path("train.log").exists()
    with files.protected() as protection:
        assert snapshot(everything) == before
    assert protection.notes[0].startswith("An earlier check was killed.")
