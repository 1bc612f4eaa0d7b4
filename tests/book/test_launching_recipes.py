"""The shell recipes that lie outside "In short", and what the SLURM file does when a node fails."""

import re
import sys

import pytest

from pitfalls.jobs.environment import free_port
from tests.chapters.shell import Shell
from tests.processes import eventually, is_running
from tools import notebooks
from tools.readers.blocks import in_short

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the recipes are for Linux")

# A rank that hangs, and needs no torch. It leaves a file named for its process.
HANG = """
import os
open(f"{os.getpid()}.rank", "w").close()
os.read(os.pipe()[0], 1)
"""
SPAWN = """
import multiprocessing, runpy
if __name__ == "__main__":
    for _ in range(2):
        multiprocessing.get_context("spawn").Process(target=runpy.run_path, args=("train.py",)).start()
"""


def cell_with(chapter_id, text):
    (path,) = (path for path in notebooks.paths() if path.stem == chapter_id)
    (source,) = (cell.source for cell in notebooks.read_plainly(path).cells if text in cell.source)
    return source


@pytest.mark.slow
def test_the_job_file_with_a_task_for_each_gpu():
    job_file = re.sub(r"(?s)torchrun .* train\.py", "python train.py", in_short("slurm-launch"))
    translation = cell_with("slurm-launch", "def main():").partition("\n\n\n")[0]
    source = f"""
import os, torch, torch.distributed as dist
def train(): pass
{translation}
main()
{in_short("slurm-launch", "2")}
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
total = torch.tensor(dist.get_rank() + 1, device="cuda")
dist.all_reduce(total)
print(f"sum {{total.item()}} on {{total.device}}")
dist.destroy_process_group()
"""
    with Shell({"train.py": source}) as shell:
        assert shell.sbatch(job_file, "--ntasks-per-node=1 --gpus-per-node=1").count("sum 3 on cuda:0") == 2


@pytest.mark.slow
def test_the_job_ends_when_one_node_fails_while_the_other_hangs():
    source = f"""
import glob, os, sys
while os.environ["SLURM_NODEID"] == "1":
    if glob.glob("*.rank"):
        sys.exit("a bad disk")
{HANG}"""
    with Shell({"train.py": source}) as shell:
        assert "a bad disk" in shell.sbatch(in_short("slurm-launch"), "--gpus-per-node=1", fails=True)
        (hung,) = shell.folder.glob("*.rank")
        assert not is_running(int(hung.stem))


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [
        "torchrun --standalone --nproc-per-node=2 train.py",
        "HF_HOME=. accelerate launch --multi_gpu --num_processes=2 --main_process_port={port} train.py",
        "SLURM_NTASKS=2 SLURM_NTASKS_PER_NODE=2 srun python train.py",
        "python spawn.py",
    ],
)
def test_the_loop_gives_py_spy_every_rank(launcher):
    if "accelerate" in launcher:
        pytest.importorskip("accelerate")
    loop = re.search(r"(?s)```bash\n(.*?)```", cell_with("debugging-a-hang", "py-spy dump"))[1]
    with Shell({"train.py": HANG, "spawn.py": SPAWN}) as shell:
        shell.mock("py-spy", "import sys; print(*sys.argv[1:])")
        _, output = shell.start(launcher.format(port=free_port()))
        assert eventually(lambda: len([*shell.folder.glob("*.rank")]) == 2), output.read_text()
        shell.run(loop)
        labels = []
        for rank in shell.folder.glob("*.rank"):
            (path,) = shell.folder.glob(f"stack.*.{rank.stem}.txt")
            assert path.read_text() == f"dump --native --full-filenames --pid {rank.stem}\n"
            labels.append(path.name.split(".")[1])
        sets_rank = "torchrun" in launcher or "accelerate" in launcher
        assert sorted(labels) == (["rank0", "rank1"] if sets_rank else ["process"] * 2)
