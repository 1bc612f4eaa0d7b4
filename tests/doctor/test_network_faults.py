"""`pitfalls doctor` on real faults of a real network, between namespaces."""

import json
import re
import sys

import pytest

from tests import namespaces

DOCTOR = ["-m", "pitfalls", "doctor", "--timeout", "10"]
GLOO_JOB = """
import datetime, torch, torch.distributed as dist
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
dist.all_reduce(total := torch.ones(1))
print(total.item())
dist.destroy_process_group()
"""


@pytest.fixture
def nodes(tmp_path):
    with namespaces.cluster(tmp_path) as nodes:
        yield nodes


def report(nodes, faults, launcher=namespaces.srun, **options):
    result = launcher(nodes, *DOCTOR, env={"CUDA_VISIBLE_DEVICES": ""} | options.pop("env", {}), **options)[0]
    assert result.stdout.count("✗") == faults, result.stdout + result.stderr
    return " ".join(result.stdout.split())


@pytest.mark.slow
def test_a_healthy_pair_under_torchrun(nodes):
    for node in nodes:
        node.add_dead_end("docker0", "172.17.0.1/16")
    assert "NCCL would use eth0, and Gloo eth0. TCP passes" in report(nodes, 0, namespaces.torchrun)


@pytest.mark.slow
def test_the_workaround_for_a_wrong_interface_cures_the_doctor_and_a_gloo_job(nodes):
    for node in nodes:
        node.add_dead_end("br-1a2b", address := f"172.{18 + node.index}.0.1/16")
        node.resolve_own_name_to(address.partition("/")[0])

    def gloo_job(variables):
        ranks = namespaces.srun(
            nodes, "-c", GLOO_JOB, env=lambda node: {"RANK": node.index, "WORLD_SIZE": 2} | variables
        )
        return [each.stdout.strip() for each in ranks]

    text = report(nodes, 2)
    assert "On node-1, NCCL takes br-1a2b (172.19.0.1), by default." in text
    assert "On node-1, Gloo takes br-1a2b (172.19.0.1), since its host name resolves to that." in text
    workaround = dict(re.findall(r"`export (\w+)=(\w+)`", text))
    assert workaround == {"NCCL_SOCKET_IFNAME": "eth0", "GLOO_SOCKET_IFNAME": "eth0"}
    report(nodes, 0, env=workaround)
    assert gloo_job(workaround) == ["2.0", "2.0"]


@pytest.mark.slow
def test_host_names_that_resolve_to_loopback_or_to_nothing(nodes):
    nodes[0].resolve_own_name_to("127.0.1.1")
    nodes[1].resolve_own_name_to(None)
    text = report(nodes, 1)
    assert "On node-0, Gloo takes lo (127.0.1.1)" in text and "its host name does not resolve" in text


@pytest.mark.slow
def test_a_firewall_that_lets_only_the_master_port_through(tmp_path):
    with namespaces.cluster(tmp_path, 3) as nodes:
        nodes[2].block_ports(but=namespaces.MASTER_PORT)
        text = report(nodes, 1)
    assert "A firewall blocks TCP connections to node-2." in text and "Leave out node-2" in text


@pytest.mark.slow
def test_a_switch_with_a_smaller_mtu_than_the_nodes(nodes):
    for node in nodes:  # with offloading, a virtual link would never see the packets' size
        node.sh("ip link set eth0 mtu 9000 gso_max_segs 1")
    assert "stalls at MTU 9000, and passes in packets of 1500 bytes" in report(nodes, 1)


STRANGERS = """
import json, socket, threading
from pitfalls.doctor.probes import connections

def impostor():
    with server.accept()[0] as connection:
        connection.sendall(connection.recv(100))

server = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=impostor).start()
port = connections.listen("127.0.0.1", "ours", 30)
calls = [(port, "ours"), (port, "theirs"), (server.getsockname()[1], "ours"), (9, "ours")]
print(json.dumps([connections.examine("127.0.0.1", *each, 30) for each in calls]))
"""


@pytest.mark.slow
def test_only_a_probe_of_the_same_run_counts_as_a_peer(nodes):
    (result,) = namespaces.finish([nodes[0].start(sys.executable, "-c", STRANGERS)])
    ours, theirs, echo, closed = json.loads(result.stdout)
    assert (ours["stage"], theirs["stage"], echo["stage"]) == ("", "greet", "greet")
    assert closed == {"stage": "connect", "error": "Connection refused"}
