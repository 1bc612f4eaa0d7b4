"""Splits a long list between `make test` and `make test-slow`."""

import pytest


def in_shares(count):
    """Slices that together take every item once. All but the first are slow."""
    return [
        pytest.param(slice(k, None, count), id=f"{k + 1} of {count}", marks=[pytest.mark.slow] * bool(k))
        for k in range(count)
    ]
