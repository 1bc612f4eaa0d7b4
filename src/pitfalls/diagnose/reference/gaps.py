"""How far one step's gradients are from one rank's, and the shape of that gap."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from pitfalls.trace.reference import Gap, Step

# Sound jobs differ by about 1e-6 in float32, and by about 1e-2 with weights or sums in 16 bits.
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-3, 0.1
_ONE_PARAMETER = 10  # times the tolerance: a single parameter's gradient is noisier than the whole
_NEGLIGIBLE = 1e-3  # of the whole gradient. A key's bias has none in theory, and only noise in practice


def _total(gaps: Iterable[Gap]) -> Gap:
    ranks, one, between = map(sum, zip((0, 0, 0), *((gap.ranks, gap.one, gap.between) for gap in gaps)))
    return Gap("", ranks, one, between)


def distance(gap: Gap) -> float:
    """The norm of the difference, over that of one rank's gradient, or of the ranks' if that is zero."""
    return math.sqrt(max(0, gap.ranks + gap.one - 2 * gap.between) / (gap.one or gap.ranks or 1))


def simple_ratio(value: float, size: int, tolerance: float) -> Fraction | None:
    """What dividing or multiplying by a number of ranks can give: 1, 2 or 1/4 on two ranks, but not 0.51."""
    divisors = [each for each in range(1, size**2 + 1) if size**2 % each == 0]
    ratios = (ratio for each in divisors for ratio in (Fraction(each), Fraction(1, each)))
    return next((ratio for ratio in ratios if math.isclose(value, ratio, rel_tol=tolerance)), None)


@dataclass
class Measurement:
    number: int  # the steps before it
    ranks: list[Step]
    one: Step
    size: int  # ranks, or `DataParallel`'s GPUs

    @property
    def is_low_precision(self) -> bool:
        return any(step.is_low_precision for step in (*self.ranks, self.one))

    @property
    def tolerance(self) -> float:
        return _LOW_PRECISION_TOLERANCE if self.is_low_precision else _TOLERANCE

    @cached_property
    def gaps(self) -> list[Gap]:
        """An optimizer that reduces gradients itself may add them, and we took their mean."""
        apart = _total(gap for gap in self.one.gaps if gap.ranks_differ)
        ratio = simple_ratio(self.factor_of(apart) or 0, self.size, self.tolerance)
        scale = float(1 / ratio) if ratio and ratio < 1 and self.size % ratio.denominator == 0 else 1
        return [
            Gap(gap.name, gap.ranks * scale**2, gap.one, gap.between * scale, gap.is_sharded, True)
            if gap.ranks_differ
            else gap
            for gap in self.one.gaps
        ]

    @cached_property
    def whole(self) -> Gap:
        return _total(self.gaps)

    @cached_property
    def significant(self) -> list[Gap]:
        floor = (_NEGLIGIBLE * self.tolerance / _TOLERANCE) ** 2 * max(self.whole.one, self.whole.ranks)
        return [gap for gap in self.gaps if max(gap.one, gap.ranks) > floor]

    @cached_property
    def differing(self) -> list[Gap]:
        """Empty if the step is equal."""
        limit = min(_ONE_PARAMETER * self.tolerance, 0.3)
        if distance(self.whole) <= self.tolerance and all(distance(gap) <= limit for gap in self.significant):
            return []
        return [gap for gap in self.significant if distance(gap) > self.tolerance]

    def factor_of(self, gap: Gap) -> float | None:
        """If the ranks' gradient is a multiple of one rank's."""
        if not (gap.one and gap.ranks):
            return None
        is_parallel = 1 - gap.between**2 / (gap.one * gap.ranks) <= self.tolerance**2
        return gap.between / gap.one if is_parallel else None

    @property
    def clip_norms(self) -> list[float]:
        """Each rank's norm over one rank's, at the first clipping, if all of them clip."""
        if not all(step.clips for step in (*self.ranks, self.one)) or not self.one.clips[0].norm:
            return []
        return [step.clips[0].norm / self.one.clips[0].norm for step in self.ranks]

    @property
    def clips_apart(self) -> bool:
        norms = self.clip_norms
        return bool(norms) and not math.isclose(min(norms), max(norms), rel_tol=self.tolerance)

    @property
    def factor_before_clipping(self) -> Fraction | None:
        """Clipping scales both gradients to the same norm, and so hides a wrong factor."""
        if not self.clip_norms or self.clips_apart or self.factor_of(self.whole) is None:
            return None
        ratio = simple_ratio(self.clip_norms[0], self.size, self.tolerance)
        return None if ratio == 1 else ratio

    @property
    def factor(self) -> Fraction | None:
        """The simple ratio, other than 1, by which all differing parameters are off."""
        ratio = simple_ratio(self.factor_of(_total(self.differing)) or 0, self.size, self.tolerance)
        return self.factor_before_clipping or (None if ratio == 1 else ratio)

    @cached_property
    def odd_ones(self) -> tuple[list[Gap], Fraction] | None:
        """The parameters that are off by a simple ratio against the others, and that ratio.

        If only some gradients have a wrong factor, clipping spreads it: then all differ, by two factors.
        """
        groups: dict[Fraction | None, list[Gap]] = {}
        for gap in self.significant:
            relative = (self.factor_of(gap) or 0) / (self.factor_of(self.significant[0]) or math.inf)
            groups.setdefault(simple_ratio(relative, self.size, self.tolerance), []).append(gap)
        ratios = sorted(filter(None, groups), key=lambda ratio: (len(groups[ratio]), -ratio))
        if len(ratios) != 2 or None in groups:
            return None
        if self.clip_norms:  # the norm before clipping says if the wrong ones are too large or too small
            ratios.sort(reverse=self.clip_norms[0] > 1)
        return groups[ratios[0]], ratios[0] / ratios[1]

    @property
    def is_empty(self) -> bool:
        return not math.isfinite(self.whole.one) or not (self.whole.one or self.whole.ranks)

    @property
    def is_equal(self) -> bool:
        # Norms that differ will matter once they pass the limit. A huge limit only asks for the norm.
        will_clip_apart = self.clips_apart and self.one.clips[0].norm > 0.1
        is_finite = math.isfinite(self.whole.ranks)
        return is_finite and not (self.is_empty or self.differing or self.factor or will_clip_apart)
