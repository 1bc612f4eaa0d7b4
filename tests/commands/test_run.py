"""The `pitfalls run` command: what it runs, and how."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from pitfalls.jobs import programs
from tests.processes import RUN, eventually, is_running, pitfalls_after, torchrun
from tests.quick import only_first


def test_run_keeps_arguments_input_and_exit_code(python, script):
    name = script("import sys; print(__name__, sys.argv, input(), 'torch' in sys.modules); sys.exit(7)")
    args = [name, "--gpus", "x", "--n", "--", "-h", "a b"]
    result = python("-m", "pitfalls", "run", "--gpus", "3", *args, input="typed\n")
    assert (result.returncode, result.stdout) == (7, f"__main__ {args} typed False\n")


def test_run_gives_gpus_to_spawned_children_and_shares_tensors_with_them(python, script):
    name = script("""
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,2,3"
        import torch, torch.multiprocessing as mp
        def child(_, x):
            x += torch.cuda.device_count()
        if __name__ == "__main__":
            x = torch.zeros(1, device=2)
            mp.spawn(child, (x,))
            print(x)
    """)
    result = python("-m", "pitfalls", "run", "--gpus", "4", name)
    assert result.stdout == "tensor([3.], device='cuda:2')\n", result.stderr


def test_run_keeps_the_readers_own_sitecustomize(python, script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.mine = True")
    result = python(
        "-m", "pitfalls", "run", script("import sys; print(sys.mine)"), env={"PYTHONPATH": str(tmp_path)}
    )
    assert result.stdout == "True\n"


def test_run_with_ranks_is_like_torchrun_on_loopback(python, script):
    name = script("""
        import os, sys, psutil, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        x = torch.ones(1, device=int(os.environ["LOCAL_RANK"]))
        dist.all_reduce(x)
        sockets = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
        if dist.get_rank() == 1:
            print(x, {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN})
            sys.exit(5)
        import time; time.sleep(600)
    """)
    result = python("-m", "pitfalls", "run", "--nproc", "2", name)
    assert (result.returncode, result.stdout) == (5, "tensor([2.], device='cuda:1') {'127.0.0.1'}\n"), (
        result.stderr
    )
    assert "rank 1 exited with status 5" in result.stderr


@pytest.mark.parametrize("options", [[], ["--nproc", "1"]])
def test_run_passes_ctrl_c_to_the_script(options, script, tmp_path):
    name = script("""
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            print("ready", flush=True); time.sleep(600)
        except KeyboardInterrupt:
            print("saved"); raise SystemExit(9)
    """)
    command = [sys.executable, "-m", "pitfalls", "run", *options, name]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        assert process.stdout.readline() == "ready\n"
        os.killpg(process.pid, signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == ("saved\n", 9)


@pytest.mark.parametrize(
    "args, message",
    [
        (["missing.py"], "there is no file 'missing.py'"),
        (["."], "is a folder"),
        (["--gpus", "0", "x.py"], "from 1 to 16"),
        (["--nproc", "many", "x.py"], "from 1 to 16"),
        ([], "required: script"),
        (["-m"], "needs the name of a module"),
        (["python train.py"], "without quotes"),
        (["--memory", "lots", "x.py"], "such as 24GB"),
        (["--timeout", "0", "x.py"], "positive number"),
        (["--nproc", "2", "torchrun", "x.py"], "starts the ranks itself"),
        (["--nodes", "5", "--nproc", "4", "-m", "this"], "from 1 to 16, not 20"),
    ],
)
def test_run_refuses_bad_input(python, args, message):
    result = python("-m", "pitfalls", "run", *args)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr


COUNT = "import torch; print(torch.cuda.device_count())"


@pytest.mark.slow
def test_run_takes_a_module_and_a_shell_script_that_overwrites_pythonpath(python, script, tmp_path):
    script(COUNT)
    (tmp_path / "job.sh").write_text(f"PYTHONPATH=. {sys.executable} train.py\nexit 3")
    assert python(*RUN, "--gpus", "3", "-m", "train").stdout == "3\n"
    result = python(*RUN, "--gpus=5", "job.sh")
    assert (result.stdout, result.returncode) == ("5\n", 3), result.stderr


def test_a_launchers_count_of_ranks_is_the_default_number_of_gpus(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.defpath)  # our environment is not activated
    assert programs.resolve(["torchrun", "--nproc_per_node", "4", "x.py"]).ranks == 4
    assert programs.resolve(["-m", "torch.distributed.run", "--nproc-per-node=3", "x.py"]).ranks == 3
    assert programs.resolve([script(""), "--num_gpus", "4"]).ranks is None


def test_a_python_without_our_package_runs_as_it_would_have(python, script, tmp_path):
    venv.create(tmp_path / "other")
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/torch.py").write_text("kind = 'its own'")
    (tmp_path / "lib/sitecustomize.py").write_text("mine = True")
    name = script("import sitecustomize, torch; print(sitecustomize.mine, torch.kind)")
    result = python(*RUN, "other/bin/python", name, env={"PYTHONPATH": str(tmp_path / "lib")})
    assert result.stdout == "True its own\n"
    assert result.stderr.endswith("python used torch and lacks pitfalls, so it had no virtual GPUs.\n")


def test_an_empty_entry_of_pythonpath_still_means_the_current_folder(python, tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "helper.py").write_text("print('found')")
    (tmp_path / "scripts/train.py").write_text("import helper")
    assert python(*RUN, "scripts/train.py", env={"PYTHONPATH": "lib:"}).stdout == "found\n"


@pytest.mark.slow
def test_ranks_get_what_torchrun_gives(python, script, tmp_path):
    name = script("""
        import json, os, sys
        json.dump([dict(os.environ), "-u" in sys.orig_argv], open(sys.argv[1] + os.environ["RANK"], "w"))
    """)
    python(*RUN, "--nproc", "2", name, "ours")
    python(*RUN, *torchrun(tmp_path), name, "theirs")
    (ours, is_unbuffered), (theirs, _) = (
        json.loads((tmp_path / n).read_text()) for n in ("ours1", "theirs1")
    )
    added = {
        key
        for key in theirs.keys() - os.environ.keys()
        if not key.startswith(("TORCHINDUCTOR", "TORCH_DISABLE", "TRITON"))
    }
    assert is_unbuffered and len(added) > 15 and not added - ours.keys()
    varying = ("MASTER_PORT", "_FILE", "_RUN_ID", "_AGENT_STORE", "_CHILD")
    assert not {key for key in added if ours[key] != theirs[key] and not key.endswith(varying)}


@pytest.mark.parametrize("command", only_first([[], ["sh", "-c", f'exec {sys.executable} "$0"']]))
def test_a_survivors_output_is_kept(python, script, command, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    name = script("""
        import os, time
        if os.environ["RANK"] == "0":
            print("loss 0.5", end=""); open("printed", "w").close(); time.sleep(600)
        while not os.path.exists("printed"): time.sleep(0.05)
        raise ValueError
    """)
    result = python(*RUN, "--nproc", "2", *command, name)
    assert (result.stdout, result.returncode) == ("loss 0.5", 1)


NODES = """
    import os, sys, torch, torch.distributed as dist
    torch.cuda.set_device(int(os.environ[sys.argv[1]]))
    dist.init_process_group("nccl")
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    os.write(1, f"{dist.get_rank()} {os.environ['GROUP_RANK']} {total.device} {total.item():.0f}\\n".encode())
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_each_node_counts_its_gpus_from_zero(python, script):
    result = python(*RUN, "--nodes", "2", "--nproc", "2", script(NODES), "LOCAL_RANK")
    expected = ["0 0 cuda:0 4", "1 0 cuda:1 4", "2 1 cuda:0 4", "3 1 cuda:1 4"]
    assert sorted(result.stdout.splitlines()) == expected, result.stderr


@pytest.mark.slow
def test_rank_for_local_rank_fails_on_the_second_node(python, script):
    result = python(*RUN, "--nodes", "2", script(NODES), "RANK")
    assert "invalid device ordinal" in result.stderr and "rank 1 exited with status 1" in result.stderr


def test_a_command_runs_once_on_each_node(python):
    result = python(*RUN, "--nodes", "2", "sh", "-c", "echo $NODE_RANK $PET_NODE_RANK/$NNODES $MASTER_ADDR")
    assert sorted(result.stdout.splitlines()) == ["0 0/2 127.0.0.1", "1 1/2 127.0.0.1"]


def test_memory_runs_out_at_the_given_size(python, script):
    name = script("""
        import torch
        kept = torch.empty(2**20, dtype=torch.uint8, device=1)
        try:
            torch.empty(2**21, dtype=torch.uint8, device=1)
        except torch.OutOfMemoryError as error:
            print(error)
        print(torch.cuda.mem_get_info(1), torch.empty(2**20, dtype=torch.uint8, device=0).device)
    """)
    first, second = python(*RUN, "--memory", "2MB", name).stdout.splitlines()
    assert first.startswith(
        "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 1 has a total capacity of 2.00"
    )
    assert second == f"(0, {2**21}) cuda:0"


def test_timeout_ends_a_whole_tree_with_its_stacks(python, script, tmp_path):
    stay = "os.mkdir('asleep'), time.sleep(600)  # café"
    name = script(f"import os, time\nopen('pid', 'w').write(str(os.getpid()))\n{stay}")
    shutil.move(tmp_path / name, tmp_path / "entraîne.py")
    pitfalls = pitfalls_after("""
        import os, tests.processes
        tests.processes.timeout_counts_from(lambda _: os.path.exists("asleep")).start()
    """)
    shell = ["sh", "-c", f"{sys.executable} entraîne.py; echo not reached"]
    result = python(*pitfalls, "run", "--timeout", "0.01", *shell)
    assert (result.returncode, result.stdout) == (124, "")
    assert f'entraîne.py", line 3, in <module>\n    {stay}' in result.stderr
    assert eventually(lambda: not is_running(int((tmp_path / "pid").read_text())))


def catches_sigterm(process):
    mask = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1]
    return int(mask, 16) >> (signal.SIGTERM - 1) & 1


@pytest.mark.parametrize("send, passed_on", [(os.kill, b"passed on\n"), (os.killpg, b"")])
def test_a_signal_reaches_the_script_once_and_does_not_end_it(send, passed_on, script, tmp_path):
    name = script("""
        import os, signal, time
        got = []
        signal.signal(signal.SIGTERM, lambda *_: got.append(1))
        while not os.path.exists("handled"): time.sleep(0.01)
        print(len(got))
    """)
    # Two signals may arrive as one, so those that the supervisor sends are counted too.
    pitfalls = pitfalls_after("""
        from pitfalls.jobs.control import Control, Job
        def pass_on(original, control):
            original(control)
            if control.interrupted_by: open("handled", "w").close()
        Patches().wrap(Control, "pass_on_signals", pass_on)
        Patches().wrap(Job, "signal", lambda send, *given: (print("passed on", flush=True), send(*given)))
    """)
    command = [sys.executable, *pitfalls, "run", name]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, start_new_session=True) as process:
        supervisor = psutil.Process(process.pid)
        # The supervisor, its witness and the script.
        assert eventually(lambda: sum(map(catches_sigterm, [supervisor, *supervisor.children()])) == 3)
        send(process.pid, signal.SIGTERM)
        assert (process.stdout.read(), process.wait()) == (passed_on + b"1\n", 0)


def test_the_command_ends_by_the_scripts_signal(python, script):
    assert python(*RUN, script("import os; os.kill(os.getpid(), 15)")).returncode == -15


def test_the_script_keeps_the_terminal(script, tmp_path):
    name = script("import os; print('foreground', os.tcgetpgrp(os.open('/dev/tty', 0)) == os.getpgrp())")
    ours, theirs = pty.openpty()
    login = (
        f"import os, sys; os.login_tty({theirs}); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    )
    subprocess.run([sys.executable, "-c", login, *RUN, name], cwd=tmp_path, pass_fds=[theirs], check=True)
    assert os.read(ours, 1000) == b"foreground True\r\n"


def test_nothing_outlives_a_killed_supervisor(script, tmp_path):
    name = script("""
        import subprocess, sys
        program = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
        subprocess.run([sys.executable, "-c", program], start_new_session=True)
    """)
    pitfalls = pitfalls_after("""
        from pitfalls.jobs.monitor import Monitor
        def update(original, monitor, **options):
            original(monitor, **options)
            for pid in monitor.processes: open(f"seen-{pid}", "w").close()
        Patches().wrap(Monitor, "update", update)
    """)
    command = [sys.executable, *pitfalls, "run", name]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        assert eventually((tmp_path / f"seen-{int(process.stdout.readline())}").exists)
        family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        process.kill()
    assert eventually(lambda: not any(map(is_running, family)))


def test_a_hint_comes_from_a_rank_and_not_from_its_launcher(python, script, tmp_path):
    result = python(*RUN, *torchrun(tmp_path), script("raise ValueError('Tensors must be contiguous')"))
    assert result.returncode == 1 and result.stderr.count("cpu-tensor-on-nccl") == 1


def test_an_old_torch_gets_one_message(python, script, tmp_path):
    (tmp_path / "old/torch-2.6.0.dist-info").mkdir(parents=True)
    Path(tmp_path, "old/torch-2.6.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.6.0")
    result = python(*RUN, "--nproc", "2", script(COUNT), env={"PYTHONPATH": str(tmp_path / "old")})
    assert result.returncode == 2 and len(result.stderr.splitlines()) == 1 and "torch 2.6.0" in result.stderr
