"""The verdict on the two runs' accounts. It needs no ranks."""

import math

import pytest

from pitfalls.diagnose.reference.gradients import compare
from pitfalls.frames import Line
from pitfalls.trace.reference import Account, Clip, Gap, Number, Step

LINE = Line("train.py", 7, "main")


def gap(name="Net.weight", factor=1.0, sideways=0.0, size=1.0, **options):
    """The ranks' gradient is `factor` times one rank's, plus a part at a right angle to it."""
    return Gap(name, size**2 * (factor**2 + sideways**2), size**2, size**2 * factor, **options)


def verdict(*steps, ranks=({}, {})):
    ones = [Step(**{"is_split": True} | each) for each in steps]
    accounts = [Account(rank, len(ranks), [Step(**own) for _ in steps]) for rank, own in enumerate(ranks)]
    return compare(accounts, Account(steps=ones))


def ids(comparison):
    return [finding.id for finding in comparison.findings]


@pytest.mark.parametrize(
    ("gaps", "is_low_precision", "found"),
    [
        ([gap(sideways=1e-5)], False, []),
        ([gap(sideways=1e-2)], False, ["per-rank-statistics"]),
        ([gap(sideways=1e-2)], True, []),
        ([gap(factor=0.5, sideways=1e-2)], True, ["gradient-scale"]),
        ([gap(), gap("Net.key_bias", sideways=3, size=1e-7)], False, []),
        ([gap(), gap("Net.scale", factor=2, size=2e-3)], False, ["gradient-scale"]),
        ([gap(factor=0.5, ranks_differ=True)], False, []),  # the optimizer adds them
        ([gap(factor=math.nan)], False, ["unexplained-difference"]),
    ],
)
def test_what_counts_as_a_gap(gaps, is_low_precision, found):
    result = verdict(*[{"gaps": gaps, "is_low_precision": is_low_precision}] * 3)
    assert (ids(result), len(result.equal)) == (found, 0 if found else 3)


@pytest.mark.parametrize(
    ("odd", "found", "words"),
    [
        ({"factor": 1.6}, "gradient-scale", "1 of 3 gradients have twice the scale"),
        ({"factor": 0.4}, "gradient-scale", "1 of 3 gradients have half of the scale"),
        ({"factor": 1.3}, "per-rank-statistics", "No one factor"),
        ({"factor": 1.6, "sideways": 0.1}, "per-rank-statistics", "No one factor"),
    ],
)
@pytest.mark.parametrize("place", [0, 2])
def test_a_factor_in_some_parameters_is_found_after_clipping_has_scaled_them_all(odd, found, words, place):
    gaps = [gap("Net.before", factor=0.8), gap("Net.router", factor=0.8)]
    gaps.insert(place, gap("Net.experts", **odd))
    (finding,) = verdict({"gaps": gaps}).findings
    assert finding.id == found and words in finding.message
    assert (finding.names == ("experts",)) == (found == "gradient-scale")


@pytest.mark.parametrize(("norm", "names"), [(1.7, {"first", "second"}), (0.9, {"head"})])
def test_the_norm_before_clipping_says_which_group_is_wrong(norm, names):
    gaps = [gap("Net.first", factor=1.2), gap("Net.second", factor=1.2), gap("Net.head", factor=0.6)]
    ranks = [{"clips": [Clip(norm, LINE)]}] * 2
    (finding,) = verdict({"gaps": gaps, "clips": [Clip(1, LINE)]}, ranks=ranks).findings
    assert set(finding.names) == names


@pytest.mark.parametrize("gaps", [[], [gap(size=0)], [gap(size=math.inf)]])
def test_nothing_to_compare_is_no_pass(gaps):
    result = verdict({"gaps": gaps})
    assert not result.equal and not result.findings and result.obstacle


def test_a_step_with_other_samples_accuses_nobody_and_is_not_counted():
    other = {"gaps": [gap(sideways=1)], "obstacle": "other samples"}
    assert (ids(result := verdict({"gaps": [gap()]}, other)), result.obstacle) == ([], "other samples")
    assert len(result.equal) == 1


@pytest.mark.parametrize(("own", "found"), [(30, ["mean-of-means"]), (10, []), (17, [])])
def test_a_number_from_python_must_follow_from_the_ranks_numbers(own, found):
    def divided_by(count):
        return {"numbers": [Number(("train.py", 7, 0), LINE, count, is_count=False, scales_a_loss=True)]}

    result = verdict({"gaps": [gap(sideways=0.2)]} | divided_by(own), ranks=(divided_by(10), divided_by(20)))
    assert ids(result) == found and (found or "train.py:7" in result.obstacle)


@pytest.mark.parametrize(("norm", "found"), [(0.5, ["sharded-clipping"]), (1e-8, [])])
def test_a_wrong_norm_is_reported_before_it_reaches_a_limit_that_is_meant(norm, found):
    ranks = [{"clips": [Clip(norm * share, LINE)]} for share in (0.6, 0.8)]
    assert ids(verdict({"gaps": [gap(is_sharded=True)], "clips": [Clip(norm, LINE)]}, ranks=ranks)) == found


@pytest.mark.parametrize(("sideways", "notes"), [(1e-6, 0), (4e-4, 1)])
def test_a_gap_between_rounding_and_the_limit_is_a_note(sideways, notes):
    result = verdict({"gaps": [gap(sideways=sideways)]})
    assert result.equal and len(result.notes) == notes


def test_batch_norm_on_each_rank_is_a_note():
    ranks = [Account(rank, 2, [Step()], batch_norms=["Net.norm"]) for rank in range(2)]
    result = compare(ranks, Account(steps=[Step(gaps=[gap()], is_split=True)]))
    assert result.equal and not result.findings and "`Net.norm`" in result.notes[0]
