"""Splits a test's parameters between `make test` and `make test-slow`."""

import pytest


def only_first(values, count=1):
    """The others are slow."""
    return [*values[:count], *(pytest.param(each, marks=pytest.mark.slow) for each in values[count:])]


def in_shares(count):
    """Slices that together take every item of a list once."""
    return only_first([slice(start, None, count) for start in range(count)])
