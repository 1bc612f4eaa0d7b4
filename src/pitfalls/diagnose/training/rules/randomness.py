"""Finds ranks, workers or epochs that draw the same random numbers for different samples."""

import itertools
from collections import Counter
from collections.abc import Iterator

from pitfalls.diagnose.training.epochs import Epoch
from pitfalls.diagnose.training.evidence import SharedEvidence
from pitfalls.diagnose.training.rule import Checked, Conclusion, Note, Rule, finding
from pitfalls.trace.training import GENERATORS, Drew, Fed
from pitfalls.wording import counted

_ID = "repeated-randomness"
_SEED = "At the start of each epoch, seed `torch`, `random` and NumPy from the seed, the epoch and the rank."
_FRAMEWORK = (
    "All ranks draw the same random numbers for {}, because a library gave them one seed. That is what "
    f"frameworks do by default, so it is no finding. See {_ID}."
)
_FEWEST_INPUTS = 4  # a few that are equal may be constants, such as masks for batches of several lengths


def _is_seeded_alike(pair: tuple[Fed, Fed]) -> bool:
    return pair[0].generator == pair[1].generator or pair[0].cpu_generator == pair[1].cpu_generator


def _shared_noise(one: Fed, other: Fed, group_size: int) -> frozenset[int]:
    """Equal random numbers, one for each element of an input.

    Ranks may draw a whole global batch alike, and each take its part. Then the shape is not an input's, or
    there is one tensor for each rank.
    """
    shapes = {tensor.shape for tensor in one.tensors if tensor.shape}
    counts = Counter(noise.shape for noise in one.noise)
    both = set(one.noise) & set(other.noise)
    return frozenset(
        each.checksum for each in both if each.shape in shapes and counts[each.shape] % group_size
    )


def _shared_by_ranks(passes: list[tuple[Fed, Fed]], steps: int, group_size: int) -> str | None:
    """What two ranks draw alike. A seed may be shared on purpose, as for a permutation that both slice."""
    if sum(one.drew_inside for one, other in passes if one.generator == other.generator) > steps / 2:
        return "the model, as dropout"
    if all(one.tensors == other.tensors for one, other in passes):  # they share all their samples
        return None
    if len({_shared_noise(*pair, group_size) for pair in passes} - {frozenset()}) >= max(1, steps / 2):
        return "the training loop, as noise"
    # An input that is new at each step and equal on both, beside others that differ: time steps, say.
    is_drawn = len({(one.generator, one.cpu_generator) for one, _ in passes}) > steps / 2
    shared = {frozenset(one.tensors) & frozenset(other.tensors) for one, other in passes} - {frozenset()}
    if is_drawn and all(map(_is_seeded_alike, passes)) and len(shared) >= max(_FEWEST_INPUTS, steps / 2):
        return "one of the model's inputs"
    return None


def _judge_ranks(seen: SharedEvidence) -> Iterator[Conclusion]:
    for (a, b), group in seen.topology.pairs().items():
        if not (passes := seen.inputs(a, b)):
            continue
        yield Checked(_ID)
        if not (
            what := _shared_by_ranks(passes, len({event.step for event, _ in seen.feeds[a]}), len(group))
        ):
            continue
        if passes[0][0].is_seeded_by_library:
            yield Note(_FRAMEWORK.format(what))
            continue
        message = (
            f"Ranks {a} and {b} draw the same random numbers for {what}. Their generators were in the same "
            f"state before {sum(map(_is_seeded_alike, passes))} of {counted(len(passes), 'backward pass')}."
        )
        event = seen.feeds[a][0][0]
        yield finding(_ID, message, group, event.step, event.line, advice=_SEED)


def _reader(own: Epoch, drew: Drew) -> str:
    return (
        f"rank {own.event.rank}" if drew.worker is None else f"worker {drew.worker} of rank {own.event.rank}"
    )


def _judge_datasets(seen: SharedEvidence) -> Iterator[Conclusion]:
    readers = {
        reader: own for own in seen.epochs.all.values() if own.is_training for reader in own.began.readers
    }
    pairs = seen.topology.pairs()
    is_by_library = any(own[0][1].is_seeded_by_library for own in seen.feeds.values() if own)
    alike: dict[object, list[Drew]] = {}
    for drew in (drew for drew in seen.draws if drew.reader in readers):
        alike.setdefault((drew.generator, drew.states, readers[drew.reader].began.loader), []).append(drew)
    for one, other in (pair for same in alike.values() for pair in itertools.combinations(same, 2)):
        one, other = sorted(
            (one, other),
            key=lambda d: (readers[d.reader].event.rank, readers[d.reader].began.number, d.worker),
        )
        ours, theirs = readers[one.reader], readers[other.reader]
        ranks = ours.event.rank, theirs.event.rank
        # A dataset that seeds by the index gives one sample the same numbers, as it means to.
        if one.indices == other.indices or (ranks[0] != ranks[1] and ranks not in pairs):
            continue
        if ranks[0] != ranks[1] and is_by_library and one.generator in GENERATORS:
            yield Note(_FRAMEWORK.format("the dataset, as augmentation"))
            continue
        first, second = _reader(ours, one), _reader(theirs, other)
        who = f"on {first} in two epochs" if first == second else f"on {first} and on {second}"
        message = (
            f"The dataset draws from {one.generator}, which gives the same numbers {who}, for different "
            "samples."
        )
        yield finding(_ID, message, set(ranks), theirs.event.step, theirs.event.line)


class RepeatedRandomness(Rule):
    ids = (_ID,)

    def judge(self, seen: SharedEvidence) -> Iterator[Conclusion]:
        yield from _judge_ranks(seen)
        yield from _judge_datasets(seen)
