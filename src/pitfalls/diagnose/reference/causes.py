"""Names the likely cause of a gap that has been measured."""

import math
from dataclasses import dataclass
from fractions import Fraction

from pitfalls.diagnose.reference import numbers
from pitfalls.diagnose.reference.gaps import Measurement, distance, simple_ratio
from pitfalls.findings import UNEXPLAINED_DIFFERENCE, Finding
from pitfalls.frames import Line

IDS = ("gather-drops-gradients", "gradient-scale", "mean-of-means", "per-rank-statistics", "sharded-clipping")
# The rules' findings that change a gradient, and so may be the cause of a gap.
RULES_CAUSES = {
    "bypassed-wrapper",
    "changed-after-wrap",
    "divergent-shards",
    "mean-of-means",
    "no-sync-placement",
    "optimizer-before-sharding",
    "replicated-weights-drift",
    "tensor-parallel-groups",
    UNEXPLAINED_DIFFERENCE,
}
_MOST_NAMES = 4
_ADVICE = (
    "Compare each layer's output and gradient with one GPU's, from the loss backwards, until they differ."
)


@dataclass(frozen=True)
class Explanation:
    id: str
    sentence: str
    line: Line | None = None
    alternatives: tuple[str, ...] = ()


def times(ratio: Fraction) -> str:
    """Such as "half of", "1/8 of" or "4 times"."""
    return {Fraction(1, 2): "half of", Fraction(2): "twice"}.get(
        ratio, f"{ratio} of" if ratio < 1 else f"{ratio} times"
    )


def _listed(values: list[float]) -> str:
    return ", ".join(f"{value:.4g}" for value in values[:8]) + (", ..." if len(values) > 8 else "")


def _clipping(step: Measurement) -> Explanation | None:
    if not step.clips_apart:
        return None
    is_split = any(gap.is_sharded for gap in step.gaps) or not step.one.is_split
    return Explanation(
        "sharded-clipping" if is_split else "per-rank-statistics",
        f"Each rank clips by a norm of its own: {_listed(step.clip_norms)} times that of one GPU. "
        + (
            "It sees only its part of the model." if is_split else "The gradients are not yet averaged there."
        ),
        step.one.clips[0].line,
    )


def _gather(step: Measurement) -> Explanation | None:
    first = step.ranks[0]
    if not first.gathers or first.has_own_backward_collective:
        return None
    sentence = "The loss uses results gathered from other ranks, and no gradient goes back to them."
    return Explanation("gather-drops-gradients", sentence, first.gathers[0])


def _uneven_counts(step: Measurement) -> Explanation | None:
    site = next((site for site in numbers.sites(step) if site.is_uneven_count(step.size)), None)
    if site is None or step.factor:
        return None
    counts = [1 / value if 0 < value < 1 else value for value in site.ranks]
    sentence = f"Each rank divides by its own count ({_listed(counts)}), and one GPU by the whole batch's."
    return Explanation("mean-of-means", sentence, site.number.line, ("per-rank-statistics",))


def with_evidence(step: Measurement) -> Explanation | None:
    return _clipping(step) or _gather(step) or _uneven_counts(step)


def _scaling_line(step: Measurement, factor: Fraction) -> Line | None:
    """The last number on the way that is off by the same factor."""
    for site in reversed(numbers.sites(step)):
        if site.number.scales_a_loss and site.ranks and len(set(site.ranks)) == 1:
            ratio = site.ranks[0] / ((site.one or [1])[0] or math.inf)
            if simple_ratio(ratio, step.size, 1e-4) in (factor, 1 / factor) and not site.is_a_count_that_grew:
                return site.number.line
    return None


def from_the_shape(step: Measurement) -> Explanation:
    if factor := step.factor:
        sentence = (
            "Look for a second division by the number of ranks, or a summed loss that is then averaged."
            if factor < 1
            else "Look for gradients that are summed over the ranks, and not averaged."
        )
        if sum(len(each.losses) for each in step.ranks[:1]) not in (0, len(step.one.losses)):
            sentence = (
                f"A rank makes {len(step.ranks[0].losses)} backward passes in a step, and one GPU makes "
                f"{len(step.one.losses)}. Check what each loss is divided by."
            )
        return Explanation("gradient-scale", sentence, _scaling_line(step, factor))
    if not math.isfinite(step.whole.ranks):
        return Explanation(UNEXPLAINED_DIFFERENCE, "Look for a mean over no samples on one of the ranks.")
    if (multiple := step.factor_of(step.whole)) is not None:
        sentence = f"They are {multiple:.3g} times as large. Check the count that the loss is divided by."
        return Explanation("gradient-scale", sentence, None, ("mean-of-means",))
    if step.odd_ones:
        sentence = "Check over which ranks each of the two groups is summed, and what it is divided by."
        return Explanation("gradient-scale", sentence)
    has_shares = step.one.is_split or len(step.ranks) == 1
    if has_shares and len(step.differing) > len(step.significant) / 2:
        sentence = "No one factor explains it, so something is computed from each GPU's share of the batch."
        return Explanation("per-rank-statistics", sentence, None, ("mean-of-means",))
    return Explanation(
        UNEXPLAINED_DIFFERENCE, "Look at what the ranks exchange between those layers and the loss."
    )


def _measured(step: Measurement, names: list[str]) -> str:
    """What was measured, in one or two sentences."""
    if not math.isfinite(step.whole.ranks):
        return "The gradients are not finite, and on one GPU with the same samples they are."
    shown = ", ".join(f"`{name}`" for name in names[:_MOST_NAMES])
    shown += f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    is_all = len(step.differing) == len(step.significant)
    if factor := step.factor_before_clipping:
        return f"Before clipping, the gradient is {times(factor)} one GPU's on the same samples ({shown})."
    gap = f"{distance(step.whole):.2g}"
    if factor := step.factor:
        subject = "Every gradient is" if is_all else f"{len(names)} of {len(step.gaps)} gradients are"
        return f"{subject} {times(factor)} one GPU's on the same samples: a gap of {gap}, in {shown}."
    if step.odd_ones:
        return (
            f"Compared with one GPU's on the same samples, {len(names)} of {len(step.gaps)} gradients have "
            f"{times(step.odd_ones[1])} the scale of the rest: a gap of {gap}, in {shown}."
        )
    if not step.differing:
        return "The gradients equal one GPU's only while their norm is below the limit of clipping."
    where = "most of all in" if is_all else "in"
    return f"The gradients differ from one GPU's on the same samples by {gap} of their norm, {where} {shown}."


def finding(step: Measurement, cause: Explanation) -> Finding:
    wrong = step.odd_ones[0] if step.odd_ones and not step.factor else step.differing or step.significant
    gaps = sorted(wrong, key=lambda gap: -round(distance(gap), 3))
    has_one_model = len({gap.name.partition(".")[0] for gap in step.gaps if "." in gap.name}) == 1
    names = [gap.name.split(".", 1)[-1] if has_one_model else gap.name for gap in gaps]
    return Finding(
        cause.id,
        tuple(names),
        f"{_measured(step, names)} {cause.sentence}",
        (line := cause.line or step.one.line) and line.with_source(),
        ranks=tuple(range(len(step.ranks))),
        step=step.number,
        alternatives=cause.alternatives,
        advice=_ADVICE if cause.id == UNEXPLAINED_DIFFERENCE else "",
    )
