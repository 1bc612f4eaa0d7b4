"""Both scripts of complete-script against one process, with every pair of what a job may use."""

import copy
import itertools
import math
import runpy
import shutil
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DistributedSampler

from tests.book import complete_script as scripts

STEPS, STOP = 8, 3  # the run resumes in mid-epoch, just after its first bad sample


class Job(NamedTuple):
    dtype: str
    ranks_after_resume: int  # 2 before it
    accumulation: int
    clipping: int
    batch_norm: int
    unused_layer: int
    bad_sample: int
    checkpointing: int
    two_nodes: int

    def __str__(self):
        uses = [name for name, value in zip(self._fields[2:], self[2:]) if value]
        return "-".join([self.dtype, f"to_{self.ranks_after_resume}", *uses])


JOBS = [
    Job("float32", 1, 1, 1, 1, 1, 1, 1, 1),
    Job("float32", 2, 0, 0, 0, 0, 1, 0, 0),
    Job("float32", 4, 1, 1, 0, 0, 0, 1, 1),
    Job("bfloat16", 1, 0, 0, 1, 0, 0, 0, 1),
    Job("bfloat16", 2, 1, 1, 1, 1, 1, 1, 1),
    Job("bfloat16", 4, 0, 1, 0, 0, 1, 0, 0),
    Job("float16", 1, 0, 0, 0, 0, 1, 1, 0),
    Job("float16", 2, 0, 1, 0, 1, 0, 0, 1),
    Job("float16", 4, 1, 0, 1, 1, 0, 0, 0),
]
# Relative to one process in float32: of each metric, and of the distance that each tensor has moved.
TOLERANCES = {"float32": (1e-4, 1e-3), "float16": (5e-3, 0.05), "bfloat16": (0.03, 0.15)}


def test_the_jobs_have_every_pair():
    for first, second in itertools.combinations(zip(*JOBS), 2):
        assert set(zip(first, second)) == set(itertools.product(first, second))


def batch_of(step):
    order = DistributedSampler(range(131), num_replicas=1, rank=0)
    order.set_epoch(step // 4)
    return list(order)[step % 4 * 32 :][:32]


def in_one_process(script, model, job, bad, clip, at_once):
    """A plain loop, which never computes a batch that has the bad sample. Returns its metrics."""
    data, held_out = script["load_datasets"]()
    optimizer, expected, skipped = torch.optim.AdamW(model.parameters()), {}, 0

    def mean_loss(samples):
        """In training, it also runs backward."""
        count, total = sum(len(targets) for _, targets in samples), 0
        for start in range(0, len(samples), at_once):
            tokens, mask, targets = script["collate"](samples[start : start + at_once]).values()
            loss = F.cross_entropy(model(tokens, mask).transpose(1, 2), targets, reduction="sum") / count
            if model.training:
                loss.backward()
            total += loss.detach()
        return total

    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = lr = 0.03 * script["lr_factor"](step, STEPS)
        if job.bad_sample and bad in batch_of(step):
            loss = norm = torch.tensor(math.nan)
            skipped += 1
        else:
            loss = mean_loss([script["Seeded"](data, 0, step // 4)[index] for index in batch_of(step)])
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            assert norm > clip or not job.clipping
            optimizer.step()
            optimizer.zero_grad()
        expected[step + 1] = {"loss": loss.item(), "norm": norm.item(), "lr": lr, "skipped": skipped}
        if step % 4 == 3:
            model.eval()
            score = mean_loss([held_out[index] for index in range(37)]).item()
            expected[step + 1] |= {"validation_loss": score, "samples": 37}
            model.train()
    return expected


@pytest.mark.parametrize("job", JOBS, ids=str)
@pytest.mark.parametrize("name", scripts.SCRIPTS)
def test_a_run_and_its_resume_equal_one_process(tmp_path, name, job):
    bad, clip = batch_of(STOP - 1)[1], 0.2 if job.clipping else math.inf
    at_once = 12 if job.accumulation else 32  # on all ranks, so that BatchNorm sees the same samples
    edits = scripts.BATCH_NORM * job.batch_norm + scripts.UNUSED_LAYER * job.unused_layer
    edits += scripts.bad_samples(f"index == {bad}") * job.bad_sample
    script = runpy.run_path(str(scripts.download(tmp_path, scripts.DDP, edits)))
    torch.manual_seed(0)
    model = script["Model"](0.0, job.checkpointing)
    torch.save(first := copy.deepcopy(model.state_dict()), tmp_path / "start.pt")
    expected = in_one_process(script, model, job, bad, clip, at_once)

    def run(out, ranks):
        command = f"--out={out} --weights=start.pt --dtype={job.dtype} --micro-batch={at_once // ranks}"
        command += f" --clip={clip} --log-every=1 --save-every={STOP} --keep=9"
        command += " --gradient-checkpointing" * job.checkpointing
        command += " --find-unused-parameters" * job.unused_layer
        path = scripts.download(tmp_path, name, edits)
        (printed,) = scripts.run(path, command, ranks=ranks, nodes=1 + job.two_nodes)
        return printed, scripts.metrics(tmp_path / out), scripts.weights(tmp_path / out)

    printed, *whole = run("whole", 2)
    shutil.copytree(tmp_path / f"whole/step-{STOP:09}", tmp_path / f"resumed/step-{STOP:09}")
    _, *resumed = run("resumed", job.ranks_after_resume)

    for_metrics, for_weights = TOLERANCES[job.dtype]
    for done, (metrics, weights) in [(0, whole), (STOP, resumed)]:
        wanted = {step: each for step, each in expected.items() if step > done}
        torch.testing.assert_close(metrics, wanted, rtol=for_metrics, atol=0, equal_nan=True)
        assert weights.keys() == first.keys()
        for key, value in model.state_dict().items():
            assert (weights[key] - value).float().norm() <= for_weights * (
                value - first[key]
            ).float().norm(), key
    if job.ranks_after_resume == 2:
        torch.testing.assert_close(resumed[1], whole[1], rtol=0, atol=0)
    if job.dtype != "float32":
        assert whole[0][1]["norm"] != pytest.approx(expected[1]["norm"], rel=1e-6)
    if job.bad_sample:
        assert f"step {STOP} skipped: rank 1 had loss nan on samples [{bad}, " in printed
