"""What preemption says of torchrun and of its job file. test_complete_script.py has its fix in company."""

import functools
import os
import signal
import socket
import time

import pytest
import torch.distributed as dist

from pitfalls import launch
from tests.chapters.requeued import logged
from tools.readers.blocks import in_short

JOB_FILE = in_short("preemption", "3")


@pytest.mark.slow
def test_the_real_torchrun_is_stopped_and_requeued():
    assert logged(JOB_FILE, "--nodes=1 --gpus-per-node=1", real_torchrun=True) == ["saved", "finished"]


@pytest.mark.parametrize("moment", ["before", "saving"])
def test_a_job_that_fails_is_not_requeued(moment):
    assert logged(JOB_FILE, "--nodes=1", **{moment: "say('failed'); sys.exit(1)"}, fails=True) == ["failed"]


def test_a_stop_file_made_by_hand_does_not_requeue():
    by_hand = "open('stop-' + os.environ['SLURM_JOB_ID'], 'w'); stop.is_set() and say('stopped'); sys.exit()"
    assert logged(JOB_FILE, "--nodes=1", before=by_hand) == ["stopped"]


def torchrun(_, folder, script, options, number):
    """The real one, on loopback. It gets the signal once its rank, a shell script, has made `ready`."""
    from torch.distributed import run
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

    def send(*_):
        while not (folder / "ready").exists():
            time.sleep(0.01)
        signal.raise_signal(number)

    os.chdir(folder)
    listener = socket.create_server(("127.0.0.1", 0))
    words = [f"--master-port={listener.getsockname()[1]}", f"--log-dir={folder}", *options, "--no-python"]
    static_tcp_rendezvous.TCPStore = functools.partial(dist.TCPStore, master_listen_fd=listener.detach())
    if number:
        LocalElasticAgent._monitor_workers = send
    try:
        run.run(run.parse_args([*words, "bash", "-c", script]))
    except SignalException:
        return "signalled"


def start(folder, script, *options, number=None):
    return launch(torchrun, folder, script, options, number, world_size=1, backend=None)[0]


def test_torchrun_signals_a_ranks_children_too_and_does_not_restart(tmp_path):
    child = "(trap 'echo child >> log; exit' TERM; touch ready; while :; do sleep 0.05; done) &"
    script = f"trap 'wait; echo rank >> log; exit 1' TERM; {child} wait"
    assert start(tmp_path, script, "--max-restarts=3", number=signal.SIGTERM) == "signalled"
    assert (tmp_path / "log").read_text().split() == ["child", "rank"]


def test_torchrun_dies_of_sigusr1(tmp_path):
    with pytest.raises(ChildProcessError, match="SIGUSR1"):
        start(tmp_path, "touch ready", number=signal.SIGUSR1)


def test_torchrun_kills_a_rank_when_the_shutdown_timeout_has_passed(tmp_path, monkeypatch, capsys):
    from torch.distributed import run

    if "--shutdown-timeout" not in run.get_args_parser().format_help():
        pytest.skip("this release always waits 30 seconds")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0")
    start(tmp_path, "trap '' TERM; touch ready; sleep 20; touch saved", number=signal.SIGTERM)
    assert "forcefully exiting" in capsys.readouterr().out and not (tmp_path / "saved").exists()


def test_max_restarts_starts_a_failed_script_again_until_it_succeeds(tmp_path):
    start(
        tmp_path,
        "echo $TORCHELASTIC_RESTART_COUNT >> log; [ $TORCHELASTIC_RESTART_COUNT = 1 ]",
        "--max-restarts=3",
    )
    assert (tmp_path / "log").read_text().split() == ["0", "1"]


def ends_at_exit(_):
    """Python ends a daemon process at exit with `terminate`, and then waits for it with no timeout."""
    from torch.utils.data import DataLoader

    exec(in_short("preemption"), block := {"os": os})
    next(batches := iter(DataLoader(range(1), num_workers=1, worker_init_fn=block["shield_worker"])))
    (worker,) = batches._workers
    worker.terminate()
    worker.join(30)
    return worker.exitcode


def test_a_shielded_worker_can_still_be_ended_by_its_rank():
    assert launch(ends_at_exit, world_size=1, backend=None) == [0]
