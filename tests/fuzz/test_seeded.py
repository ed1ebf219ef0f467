"""The fuzz targets on fixed seeds: a few among the quick tests, and more among the wide ones."""

import random
from importlib import import_module

import pytest

from tests.fuzz.targets import TARGETS

# The quick tests' count of cases, and how far some must come if the target is to test anything.
_CASES = {
    "compiler": (25, "resumes"),
    "normalizer": (150, "rendered"),
    "guard": (20, "byte_level"),
    "parser": (8, "calls"),
    "state": (12, "taken"),
    "histories": (40, "shared"),
    "reader": (500, "read"),
}


@pytest.mark.parametrize("times", [1, pytest.param(20, marks=pytest.mark.wide)])
@pytest.mark.parametrize("name", _CASES)
def test_target(name, times):
    count, furthest = _CASES[name]
    assert furthest in {TARGETS[name](random.Random(seed)) for seed in range(count * times)}


@pytest.mark.wide
def test_server():
    statuses = import_module("tests.fuzz.server").check_server(0, examples=8)  # schemathesis comes with the wide extra
    assert min(statuses[200], statuses[400]) > 50
