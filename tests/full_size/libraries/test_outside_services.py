"""Nothing invented leaves the machine, and weights need not come to it. The Hub is a server on loopback."""

import http.server
import json
import re
import sys
import threading
from types import SimpleNamespace

import pytest

from pitfalls.full_size.libraries import trackers
from pitfalls.patches import Patches


def test_a_tracker_is_off_whatever_the_script_asks_for(monkeypatch):
    monkeypatch.setattr("os.environ", {"WANDB_MODE": "online"})
    wandb = SimpleNamespace(init=lambda project=None, mode=None: (project, mode))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setitem(sys.modules, "neptune", SimpleNamespace())  # a folder of that name
    with Patches() as patches:
        trackers.install(patches)
        assert wandb.init("llama", "online") == wandb.init(project="llama") == ("llama", "disabled")
    assert sys.modules["os"].environ["WANDB_MODE"] == "disabled"


@pytest.fixture
def hub(tmp_path):
    """Serves parts of `tmp_path / "weights"`, and keeps each request's method and size."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            first, last = map(int, re.findall(r"\d+", self.headers.get("range", "0-0")))
            body = (tmp_path / "weights").read_bytes()[first : last + 1]
            requests.append((self.command, len(body)))
            self.send_response(206)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_HEAD = do_POST = do_PUT = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


SCRIPT = """
    from safetensors.torch import load_file, save_file  # this is what imports torch
    import fsspec, huggingface_hub as hub, os, transformers.utils
    weights = load_file(transformers.utils.cached_file("a/b", "model.safetensors"), "cuda")
    print(weights["ids"].tolist(), list(weights["weight"].shape), weights["weight"].dtype)

    os.makedirs(kept := os.environ["HF_HOME"] + "/datasets/tokens")
    save_file(weights, kept + "/computed.safetensors")
    assert os.path.getsize(kept + "/computed.safetensors") < 1000
    name = hub.create_repo("tuned", exist_ok=True).repo_id
    hub.HfApi().upload_folder(repo_id=name, folder_path=kept, run_as_future=True).result()
    hub.upload_file(repo_id=name, path_or_fileobj=b"", path_in_repo="a")
    try:
        fsspec.spec.AbstractBufferedFile(fsspec.filesystem("memory"), "last.ckpt", "wb")
    except PermissionError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_job_that_loads_from_the_hub_and_pushes_to_it(python, script, tmp_path, hub):
    pytest.importorskip("transformers")
    import torch
    from safetensors.torch import save_file

    save_file({"weight": torch.ones(1024, 1024).half(), "ids": torch.arange(3)}, tmp_path / "weights")
    address, requests = hub
    variables = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
    result = python("-m", "pitfalls", "fit", "--json=r.json", script(SCRIPT), env=variables)
    assert "[0, 1, 2] [1024, 1024] torch.float16" in result.stdout, result.stderr
    assert "does not let a job write to a remote store" in result.stdout, result.stderr
    assert {method for method, _ in requests} == {"GET"} and sum(size for _, size in requests) < 1000
    assert json.loads((tmp_path / "r.json").read_text())["memory"][0]["allocated"] == 2**21 + 512
    assert not list((tmp_path / "hf/datasets").rglob("*"))
