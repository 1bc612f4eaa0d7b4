"""The network of `shell.py`: hosts `node1`, `node2` and so on, whose stores are all on loopback.

Left to itself, a `TCPStore` listens on every interface. Here it takes a free loopback port, and a link named
`host:port` says which. So a block may name any port, and reaches only a store that its own command opened.
"""

import os
import re
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

from pitfalls.child.config import Config
from pitfalls.child.imports import AfterImport
from pitfalls.jobs.environment import LOOPBACK

PORTS = "_PITFALLS_TEST_PORTS"  # names the folder of links
_hosted = set()


def _this_host(name=""):
    return f"node{Config.of().node + 1}"


def _addresses(host, port, *_, **__):
    if not (match := re.fullmatch(r"node(\d+)|localhost|127\.0\.0\.1", str(host))):
        raise socket.gaierror(socket.EAI_NONAME, f"{host} is not in this cluster")
    return [(socket.AF_INET, socket.SOCK_STREAM, 6, host, (f"127.0.0.{match[1] or 1}", port or 0))]


def _link(host, port):
    return Path(os.environ[PORTS], f"{_this_host() if host in ('localhost', LOOPBACK) else host}:{port}")


def _patch_store():
    dist = sys.modules["torch"].distributed
    original = dist.TCPStore.__init__

    def init(
        self, host_name, port, world_size=None, is_master=False, timeout=timedelta(minutes=5), **options
    ):
        link = _link(host_name, port)
        if is_master := is_master and link not in _hosted:  # a second tenant shares the first's server
            listener = socket.create_server((LOOPBACK, 0))
            free = listener.getsockname()[1]
            try:
                for each in {_link(LOOPBACK, port or free), _link(LOOPBACK, free)}:
                    each.symlink_to(str(free))
                    _hosted.add(each)
            except FileExistsError:
                raise dist.DistNetworkError(f"port {port}: address already in use") from None
            options["master_listen_fd"] = listener.detach()
        else:
            deadline = time.monotonic() + timeout.total_seconds()
            while not link.is_symlink():
                if time.monotonic() > deadline:
                    raise dist.DistNetworkError(f"nothing listens on {link.name}")
                time.sleep(0.05)
            free = int(os.readlink(link))
        original(self, LOOPBACK, free, world_size, is_master, timeout, **options)

    dist.TCPStore.__init__ = init


def install():
    socket.gethostname = socket.getfqdn = _this_host
    socket.getaddrinfo = _addresses
    AfterImport("torch", _patch_store)
