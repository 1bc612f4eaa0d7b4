"""Lines up the steps of two runs, and finds the first at which they diverge."""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from pitfalls.diagnose.training.assessment import Assessment, cut_short, untrusted
from pitfalls.diagnose.training.rule import Checked, Conclusion, NoPass, Note, finding
from pitfalls.findings import UNEXPLAINED_DIFFERENCE, Finding
from pitfalls.trace.training import (
    GENERATORS,
    CollectorFailed,
    Loaded,
    Observed,
    Opened,
    StepState,
    Truncated,
    Wrote,
)
from pitfalls.wording import counted, ranks_named

RESUME = "inexact-resume"
_Step = dict[int, tuple[StepState, StepState]]  # of A and of B, by rank
_ADVICE = {
    "weights": "the model's weights",
    "frozen-weights": "every model that the step calls, such as a teacher or a moving average",
    "buffers": "the model's whole `state_dict()`, which has its buffers",
    "optimizer": "`optimizer.state_dict()`",
    "learning-rate": "`scheduler.state_dict()`",
    "batch": "the position in the data, and the epoch for `set_epoch`",
    "random-state": "each rank's own random state",
}
_NAMES = {
    "weights": "the weights",
    "frozen-weights": "weights that the optimizer does not hold",
    "buffers": "the model's buffers",
    "optimizer": "the optimizer's state",
    "learning-rate": "the learning rate",
    "batch": "the batch",
    "random-state": "the random state",
}


@dataclass
class History:
    """The steps of one of the two runs."""

    steps: dict[int, list[tuple[Observed, StepState]]] = field(default_factory=dict)  # by rank
    # Before the first step: the files that it read, and how often a rank called `load_state_dict`.
    opened: set[str] = field(default_factory=set)
    loads: Counter[int] = field(default_factory=Counter)
    written: dict[str, bool] = field(default_factory=dict)  # by path: whether that came after a step
    notes: list[Note] = field(default_factory=list)
    failures: list[NoPass] = field(default_factory=list)

    def add(self, event: object) -> None:
        match event:
            case Observed(fact=StepState() as state):
                self.steps.setdefault(event.rank, []).append((event, state))
            case Observed(step=0, fact=Loaded()):
                self.loads[event.rank] += 1
            case Observed(step=0, fact=Opened(path)):
                self.opened.add(path)
            case Observed(fact=Wrote(path)):
                self.written[path] = event.step > 0
            case Observed(fact=Truncated()):
                self.notes.append(cut_short(event))
            case CollectorFailed():
                self.failures.append(untrusted(event))

    def __len__(self) -> int:
        return min(map(len, self.steps.values()), default=0)

    def at(self, index: int, ranks: list[int]) -> list[StepState]:
        return [self.steps[rank][index][1] for rank in ranks]


def _used_generators(run: History) -> list[int]:
    """Those that most steps draw from. A loader draws a seed for each epoch, even if nothing uses it."""
    states = [state.generators for _, state in run.steps[min(run.steps)]]
    changes = [sum(a[n] != b[n] for a, b in itertools.pairwise(states)) for n in range(len(GENERATORS))]
    return [n for n, count in enumerate(changes) if count > (len(states) - 1) / 2]


def _differences(a: StepState, b: StepState, generators: list[int]) -> list[str]:
    kept = [(ours, theirs) for ours in a.kept for theirs in b.kept if ours.model == theirs.model]
    differs = {
        "weights": a.weights != b.weights,
        "frozen-weights": any(ours.frozen != theirs.frozen for ours, theirs in kept),
        "buffers": any(ours.buffers != theirs.buffers for ours, theirs in kept),
        "optimizer": a.optimizer != b.optimizer,
        "learning-rate": a.rates != b.rates,
        "batch": a.batch != b.batch,
        "random-state": any(a.generators[n] != b.generators[n] for n in generators),
    }
    found = [name for name, is_different in differs.items() if is_different]
    # Buffers are taken after the step, so they also differ for any other reason that its forward pass does.
    return [
        name for name in found if name != "buffers" or not {"weights", "batch", "random-state"} & set(found)
    ]


def _start(a: History, b: History, ranks: list[int], generators: list[int]) -> int | None:
    """The step of A whose weights B starts from. A learning rate of 0 gives several: take the most alike."""
    first = b.at(0, ranks)

    def unlikeness(index: int) -> tuple[int, int]:
        found = [_differences(x, y, generators) for x, y in zip(a.at(index, ranks), first)]
        return sum("weights" in each for each in found), sum(map(len, found))

    best = min(range(len(a)), key=unlikeness)
    if unlikeness(best)[0] < len(ranks):
        return best
    return len(a) if [s.result for s in a.at(len(a) - 1, ranks)] == [s.weights for s in first] else None


def _evidence(name: str, a: StepState, b: StepState, generators: list[int]) -> str:
    if name == "learning-rate":
        one, other = next(((x, y) for x, y in zip(a.rates, b.rates) if x != y), (0, 0))
        return f"{_NAMES[name]} ({one:.6g} in A, {other:.6g} in B)"
    if name == "random-state":
        which = (GENERATORS[n] for n in generators if a.generators[n] != b.generators[n])
        return f"{_NAMES[name]} (of {' and '.join(which)})"
    return _NAMES[name]


def _parting(id_: str, step: _Step, event: Observed, generators: list[int]) -> Finding:
    found = {rank: _differences(*pair, generators) for rank, pair in step.items()}
    differs = tuple(name for name in _NAMES if any(name in own for own in found.values()))
    parts = []
    for name in differs:
        where = [rank for rank, own in found.items() if name in own]
        on = f" on {ranks_named(where)}" if len(where) < len(step) else ""
        parts.append(_evidence(name, *step[where[0]], generators) + on)
    message = f"At step {event.step + 1}, the runs differ in {'; '.join(parts)}."
    if not differs:
        message = (
            f"Step {event.step + 1} gives different weights, from equal weights, optimizer states, learning "
            "rates, inputs and random states."
        )
        advice = (
            "Look for other state: the targets, a `GradScaler`, a generator or counter of your "
            "own. On real GPUs, try `torch.use_deterministic_algorithms(True)`."
        )
    elif id_ == RESUME:
        advice = f"Save and restore {'; '.join(_ADVICE[name] for name in differs)}."
    else:
        advice = "Seed every generator before it is used, and give both runs the same settings."
    ranks = [rank for rank, own in found.items() if own] or step
    return finding(
        id_, message, ranks, event.step, event.line, differs=differs or ("weights",), advice=advice
    )


def _compare_from(
    a: History, b: History, start: int, ranks: list[int], id_: str
) -> tuple[str, list[Conclusion]]:
    length, generators = min(len(a) - start, len(b)), _used_generators(a)
    first, matters = None, False
    for index in range(length):
        step = dict(zip(ranks, zip(a.at(start + index, ranks), b.at(index, ranks))))
        differs = {name for pair in step.values() for name in _differences(*pair, generators)}
        matters = bool(differs - {"random-state"}) or any(x.result != y.result for x, y in step.values())
        if first is None and (differs or matters):
            first = step, a.steps[ranks[0]][start + index][0]
        if matters:
            break
    if first and matters:
        return f"The runs diverge at step {first[1].step + 1}.", [_parting(id_, *first, generators)]
    notes = [Note("The random states differ, but changed no batch and no weight.")] if first else []
    return f"The runs agree, bit for bit, in the {counted(length, 'step')} that both make.", [
        Checked(id_),
        *notes,
    ]


def _not_resumed(b: History, ranks: list[int], message: str) -> tuple[str, list[Conclusion]]:
    advice = "Load the model's weights strictly, on every rank, from a checkpoint that A writes."
    line = b.steps[ranks[0]][0][0].line
    return "B does not continue A.", [
        finding(RESUME, message, ranks, 0, line, differs=("weights",), advice=advice)
    ]


def _nothing(why: str) -> tuple[str, list[Conclusion]]:
    return (headline := f"Nothing was compared: {why}."), [NoPass(headline)]


def _compare(a: History, b: History) -> tuple[str, list[Conclusion]]:
    ranks = sorted(a.steps.keys() & b.steps.keys())
    start = _start(a, b, ranks, _used_generators(a)) if ranks else None
    if start is None and a.steps.keys() != b.steps.keys():  # shards differ, even if whole weights do not
        return _nothing("no rank of B starts from weights that it had in A")
    if start == len(a):
        return _nothing("B starts where A ends. Let A run on past its checkpoint")
    # What A wrote before it trained is a cache, or its first weights.
    opened = {path for path in b.opened - a.opened if a.written.get(path, True)}
    loads_more = b.loads.total() > a.loads.total() and (opened or not b.opened - a.opened)
    reads_a_checkpoint = any(a.written.get(path) for path in b.opened)
    if start is None and (reads_a_checkpoint or loads_more):
        return _not_resumed(b, ranks, "B loads a checkpoint, but starts from weights that A never had.")
    if start == 0 and reads_a_checkpoint and opened:
        message = "B loads a checkpoint that A wrote after training, and yet starts from A's first weights."
        return _not_resumed(b, ranks, message)
    headline, found = _compare_from(a, b, start or 0, ranks, RESUME if start else UNEXPLAINED_DIFFERENCE)
    if start:
        return (
            f"B starts from the weights after step {a.steps[ranks[0]][start][0].step} of A. {headline}",
            found,
        )
    if (opened or loads_more) and not any(isinstance(each, Finding) for each in found):
        why = "Not a pass. B loads something that A does not, and yet starts from the beginning, as A does."
        return f"{why} {headline}", [*found, NoPass(why)]
    return f"Both start from the beginning. {headline}", found


def compare(a: History, b: History) -> tuple[str, Assessment]:
    """Returns the headline too. Both must have steps, unless they have failures."""
    if failures := a.failures + b.failures:
        return f"Not a pass. {failures[0].reason}", Assessment.of(failures)
    headline, conclusions = _compare(a, b)
    if a.steps.keys() != b.steps.keys():
        conclusions.append(Note(f"A has {counted(len(a.steps), 'rank')} and B has {len(b.steps)}."))
    return headline, Assessment.of([*a.notes, *b.notes, *conclusions])
