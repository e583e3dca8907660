"""Marks the slow tests, and orders and groups all tests so that two workers keep two cores busy."""

import pytest

WAITING_FIXTURES = {"cluster", "nursery"}
"""Tests with these mostly wait for SLURM or hivemind."""
FRAMEWORK_FOLDERS = {"integrations", "simulated", "training"}
QUICK_TRAINING = "test_runs.py"
"""The one file whose runs of the trainer are not marked slow."""


def needs_frameworks(items):
    """Whether any of these tests may use NeMo, megatron-core, Lightning or Transformers."""
    return any(_folder(item) in FRAMEWORK_FOLDERS | {"parallel"} for item in items)


def schedule(items):
    """Sort the tests and give each a group. A group runs on one worker, so it builds its fixtures once.

    The tests that wait are one group, and start first. Every other file is a group. The files that use
    several processes come next, to fill the core that the waiting leaves free. The short files come last, so
    that the workers finish together.
    """
    places = {}
    for item in items:
        if _is_slow(item):
            item.add_marker(pytest.mark.slow)
        place = _place(item)
        places[item.path] = min(place, places.get(item.path, place))
    items.sort(key=lambda item: places[item.path])
    for item in items:
        group = f"{item.path.parent.name}.{item.path.stem}" if places[item.path] else "waiting"
        item.add_marker(pytest.mark.xdist_group(group))


def _is_slow(item):
    fixtures = set(item.fixturenames)
    return (
        bool(fixtures & {*WAITING_FIXTURES, "start"})
        or ("ranks" in fixtures and _folder(item) in FRAMEWORK_FOLDERS)
        or ("train" in fixtures and item.path.name != QUICK_TRAINING)
    )


def _place(item):
    fixtures, slow = set(item.fixturenames), item.get_closest_marker("slow")
    tiers = [fixtures & WAITING_FIXTURES, slow and fixtures & {"ranks", "start"}, slow, "ranks" in fixtures]
    return next((place for place, fits in enumerate(tiers) if fits), len(tiers))


def _folder(item):
    return item.nodeid.removeprefix("tests/").partition("/")[0]
