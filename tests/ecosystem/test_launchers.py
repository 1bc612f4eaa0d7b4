"""`pitfalls run` under other launchers. `make test-ecosystem` installs them; without them these skip."""

import pytest

from pitfalls.jobs.environment import free_port
from tests.processes import RUN


def test_accelerate_launch_with_a_gather_on_one_rank(python, script):
    pytest.importorskip("accelerate")
    name = script("""
        import accelerate, torch
        accelerator, model = accelerate.Accelerator(), torch.nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        for step in range(5):
            loss = model(torch.ones(4, device=accelerator.device)).sum()
            accelerator.backward(loss)
            optimizer.step()
            if accelerator.is_main_process and step == 2:
                print(accelerator.gather(loss))
    """)
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    text = python(*RUN, "accelerate", "launch", *options, name).stderr
    assert "✗ one-rank-only" in text and "after 3 optimizer steps" in text and "At train.py:10" in text


def test_lightning_starts_its_own_ranks_and_saves_on_one(python, script):
    pytest.importorskip("lightning")
    name = script("""
        import lightning, torch
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(4, 4)
            def training_step(self, x): return self.net(x).sum()
            def configure_optimizers(self): return torch.optim.SGD(self.parameters())
            def on_train_epoch_end(self):
                if self.global_rank == 0:
                    self.trainer.save_checkpoint("last.ckpt")
        trainer = lightning.Trainer(accelerator="gpu", devices=2, strategy="ddp", max_epochs=2)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=2))
    """)
    text = python(*RUN, name).stderr
    assert "✗ one-rank-only" in text and "At train.py:11, in Model.on_train_epoch_end" in text


ALL_REDUCE = """
    import os, torch, torch.distributed as dist
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    total = torch.ones(1, device="cuda")
    dist.all_reduce(total)
    open(f"rank{dist.get_rank()}", "w").write(f"{total.device} {total.item():.0f}")
    dist.destroy_process_group()
"""


def results(folder):
    return [path.read_text() for path in sorted(folder.glob("rank*"))]


def test_the_deepspeed_launcher(python, script, tmp_path):
    pytest.importorskip("deepspeed")
    result = python(*RUN, "deepspeed", "--num_gpus=3", f"--master_port={free_port()}", script(ALL_REDUCE))
    assert results(tmp_path) == ["cuda:0 3", "cuda:1 3", "cuda:2 3"], result.stderr


def test_torchrun_on_two_nodes(python, script, tmp_path):
    pytest.importorskip("accelerate", reason="torchrun's own store listens on every interface")
    result = python(*RUN, "--nodes=2", "torchrun", "--nproc-per-node=2", script(ALL_REDUCE))
    assert results(tmp_path) == ["cuda:0 4", "cuda:1 4"] * 2, result.stderr
