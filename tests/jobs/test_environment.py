import socket
import sys
from pathlib import Path

import pytest

from pitfalls.jobs.environment import LOOPBACK, free_port, node_variables, rank_variables


@pytest.mark.parametrize("ranks, nodes, threads", [(2, 1, "1"), (1, 1, None), (2, 2, None)])
def test_threads_are_limited_only_where_ranks_share_a_node(monkeypatch, tmp_path, ranks, nodes, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with rank_variables(ranks, nodes, tmp_path) as variables:
        assert [each.get("OMP_NUM_THREADS") for each in variables] == [threads] * ranks


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the range from /proc")
def test_the_nodes_meet_at_a_port_that_the_system_gives_to_no_other_process():
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    if first < 32768:
        pytest.skip("this machine's range is wider than Linux's default")
    (port,) = {int(each["MASTER_PORT"]) for each in node_variables(2)}
    assert not first <= port <= last


def test_a_port_that_is_in_use_is_passed_over(monkeypatch):
    with socket.create_server((LOOPBACK, 0)) as server:
        taken, free = server.getsockname()[1], free_port()
        monkeypatch.setattr("random.SystemRandom.sample", lambda *_: [taken, free])
        assert free_port() == free
