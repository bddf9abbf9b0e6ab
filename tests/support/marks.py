"""Splitting a wide matrix between `make test` and `make test-slow`."""

import pytest


def slow(*cases):
    """Cases for `parametrize`, marked as slow. A tuple holds one case's arguments."""
    return [pytest.param(*case if type(case) is tuple else [case], marks=pytest.mark.slow) for case in cases]


def slow_but(cases, *kept):
    """All of these cases, of which only the kept ones are not slow."""
    assert all(case in cases for case in kept), kept
    return [*kept, *slow(*(case for case in cases if case not in kept))]
