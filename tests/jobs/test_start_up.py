"""Nothing slow is imported before it is needed, and a kernel does not wait for our helpers."""

import os

import psutil
import pytest
from nbval.kernel import CURRENT_ENV_KERNEL_NAME, start_new_kernel

from pitfalls import launch, patches
from pitfalls.virtual import activation
from tests.processes import eventually, is_running
from tools import kernels


def test_running_a_script_and_naming_draw_need_no_torch(python):
    program = """
        import sys
        from pitfalls import draw, run_script, verdict
        run_script("print('ran')")
        print("torch" in sys.modules)
    """
    result = python("-c", program)
    assert result.stdout == "ran\nFalse\n", result.stderr


def test_the_compiler_loads_only_when_needed_and_still_runs_eagerly(python):
    program = """
        import sys, torch, pitfalls
        from torch import compile  # not through the attribute that we patch
        pitfalls.use_gpus(2)
        net = torch.nn.DataParallel(torch.nn.Linear(1, 1).cuda())
        net(torch.ones(2, 1)).sum().backward()
        print("torch._dynamo" in sys.modules)
        torch.optim.Adam(net.parameters()).step()
        def backend(graph, inputs): raise SystemExit("compiled")
        print(compile(lambda x: x + 1, backend=backend)(torch.ones(1)), net(torch.ones(2, 1)).device)
        print(torch._dynamo.eval_frame._stance.stance)
    """
    result = python("-c", program)
    assert result.stdout.endswith("\nFalse\ntensor([2.]) cuda:0\nforce_eager\n"), result.stderr


@pytest.mark.slow
def test_an_import_hook_of_the_old_kind_does_not_stop_the_compiler_loading(python):
    program = """
        import sys, torch, pitfalls
        class OldHook:
            def find_module(self, name, path=None): pass
        sys.meta_path.insert(0, OldHook())
        pitfalls.use_gpus(2)
        import torch._dynamo
        print(torch._dynamo.eval_frame._stance.stance)
    """
    result = python("-c", program)
    assert result.stdout.endswith("\nforce_eager\n"), result.stderr


@pytest.mark.slow
def test_the_compiler_works_after_a_block_that_first_needed_it(python):
    program = """
        import torch, pitfalls
        with pitfalls.virtual_gpus():
            torch.optim.SGD(torch.nn.Linear(1, 1).cuda().parameters())
        def backend(graph, inputs):
            print("compiled")
            return graph
        torch.compile(lambda x: x.to(torch.device("cpu")) + 1, backend=backend, fullgraph=True)(torch.ones(1))
    """
    result = python("-c", program)
    assert result.stdout == "compiled\n", result.stderr


@pytest.fixture
def kernel():
    with kernels.nbval_over_unix_sockets():
        manager, client = start_new_kernel(kernel_name=CURRENT_ENV_KERNEL_NAME)
    yield manager, client
    client.stop_channels()
    if manager.has_kernel:
        manager.shutdown_kernel(now=True)


def test_a_kernel_that_has_launched_exits_by_itself_and_leaves_nothing(kernel):
    manager, client = kernel
    reply = client.execute_interactive("from pitfalls import launch; launch(abs)", timeout=120)
    assert reply["content"]["status"] == "ok"
    process = manager.provisioner.process
    helpers = psutil.Process(process.pid).children(recursive=True)
    assert helpers and process.pid not in [os.getpgid(helper.pid) for helper in helpers]

    client.shutdown()
    assert process.wait(timeout=60) == 0
    assert eventually(lambda: not any(is_running(helper.pid) for helper in helpers))


def test_a_rank_skips_no_module_that_binds_what_we_replace(gpus):
    def stale_names(rank):
        originals = {id(original) for original, _ in activation._replacements()}
        return [
            f"{module}.{name}"
            for module, namespace in patches._namespaces()
            for name, value in namespace.items()
            if id(value) in originals
        ]

    assert launch(stale_names, world_size=1, backend=None) == [[]]
