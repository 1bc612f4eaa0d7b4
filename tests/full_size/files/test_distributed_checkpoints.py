import pytest
import torch
import torch.distributed.checkpoint as dcp

SCRIPT = """
    import os, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import *
    from torch.distributed.fsdp import fully_shard
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl")
    model = torch.nn.Linear(1024, 1024, bias=False)
    fully_shard(model)

    state = {"model": model.state_dict(), "step": torch.tensor(0)}
    dcp.load(state, checkpoint_id="real")
    assert state["step"] == 7
    for save in dcp.save, lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result():
        step = state["step"].add_(1).item()
        save(state, checkpoint_id="new")
        state["step"].zero_()
        dcp.load(state, checkpoint_id="new")
        assert state["step"] == step and os.path.getsize(f"new/__{dist.get_rank()}_0.distcp") < 10_000

    whole = {"weight": torch.ones(1024, 1024)} if dist.get_rank() == 0 else {}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, whole, options=options)
    torch.cuda.reset_peak_memory_stats()
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    assert torch.cuda.max_memory_allocated() == 2**20 + 2**22  # a quarter, and the whole
"""


@pytest.mark.slow
def test_each_rank_loads_and_saves_without_the_others(python, script, tmp_path, recwarn):
    dcp.save(
        {"model": {"weight": torch.ones(1024, 1024)}, "step": torch.tensor(7)},
        checkpoint_id=tmp_path / "real",
    )
    result = python("-m", "pitfalls", "fit", "--nproc=4", script(SCRIPT))
    assert result.returncode == 0 and "anks 0 and 3" in result.stdout, result.stdout + result.stderr
    assert not (tmp_path / "new").exists()
