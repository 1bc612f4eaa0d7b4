"""The arguments of trainer-hidden-dataparallel's broken program, as a script."""

import functools

from tests.chapters.shell import Shell

SCRIPT = """
import os
from pathlib import Path

from transformers import TrainingArguments

world_size = int(os.environ.get("WORLD_SIZE", 1))
args = TrainingArguments(per_device_train_batch_size=2, gradient_accumulation_steps=8 // (2 * world_size))
samples = args.train_batch_size * args.world_size * args.gradient_accumulation_steps
Path(f"{args.process_index}.txt").write_text(f"{args.parallel_mode.name} {samples}")
"""


@functools.cache  # both trials have the same broken command
def steps_under(command):
    """Each process's parallel mode, and the samples that all take in a step."""
    with Shell({"train.py": SCRIPT}, gpus=2) as shell:
        shell.run(command)
        return [file.read_text() for file in shell.folder.glob("*.txt")]
