"""Mocks of SLURM's commands for `shell.py`. They set its manual's variables, and refuse unknown options."""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from pitfalls.child import config


def _parser(*options):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for option in options:
        parser.add_argument(option)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    return parser


def sbatch():
    """Runs the job file once, on the first node. Unlike SLURM's, it waits, and prints the log."""
    parser = _parser(
        *("--nodes", "--ntasks-per-node", "--gpus-per-node", "--cpus-per-task"),
        *("--mem", "--time", "--output", "--job-name"),
    )
    text = Path(parser.parse_args().command[0]).read_text()
    if not text.startswith("#!"):
        sys.exit("sbatch: the first line must start with #!")
    header = re.match(r"(#.*\n|\s*\n)*", text)[0]  # directives end at the first command
    lines = re.findall(r"(?m)^#SBATCH (.*)", header)
    job = parser.parse_args(
        [word for line in lines for word in shlex.split(line, comments=True)] + sys.argv[1:]
    )
    nodes, tasks = int(job.nodes or 1), int(job.ntasks_per_node or 1)
    variables = {
        "SLURM_JOB_ID": 4242,
        "SLURM_JOB_NODELIST": f"node[1-{nodes}]",
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_NTASKS": nodes * tasks,
        "SLURM_NTASKS_PER_NODE": tasks,
        "SLURM_CPUS_PER_TASK": job.cpus_per_task,
        **dict.fromkeys(["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"], 0),
    }
    variables = os.environ | {name: str(value) for name, value in variables.items() if value is not None}
    log = Path((job.output or "slurm-%j.out").replace("%j", variables["SLURM_JOB_ID"]))
    with log.open("w") as output:
        environment = config.applied(variables, gpus=int(job.gpus_per_node or 0))
        status = subprocess.call(["bash", *job.command], env=environment, stdout=output, stderr=output)
    print(log.read_text(), end="")
    sys.exit(status)


def srun():
    """Starts the command once for each task. Each node has GPUs of its own."""
    step = _parser("--cpus-per-task", "--kill-on-bad-exit").parse_args()
    if step.cpus_per_task == "":
        sys.exit("srun: --cpus-per-task needs a number")
    running = {}
    for task in range(int(os.environ["SLURM_NTASKS"])):
        node, local = divmod(task, int(os.environ["SLURM_NTASKS_PER_NODE"]))
        own = {"SLURM_PROCID": str(task), "SLURM_LOCALID": str(local), "SLURM_NODEID": str(node)}
        process = subprocess.Popen(step.command, env=config.applied(os.environ | own, node=node))
        running[process.pid] = process
    failed = False
    while running:
        pid, status = os.wait()
        del running[pid]
        failed |= status != 0
        if status and step.kill_on_bad_exit == "1":
            for process in running.values():
                os.kill(process.pid, 15)
    sys.exit(failed)


def scontrol():
    assert sys.argv[1:3] == ["show", "hostnames"], sys.argv
    count = int(re.fullmatch(r"node\[1-(\d+)\]", sys.argv[3])[1])
    sys.stdout.write("".join(f"node{number + 1}\n" for number in range(count)))  # at once, for `head`
