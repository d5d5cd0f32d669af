from dataclasses import replace

import pytest

from keras_janus import Schedule
from keras_janus.core.plan import default_levels
from keras_janus.core.schedule import alpha_grid, capped, relative_cost, token_counts
from tests.planning.support import BASE, MODEL

LARGE = replace(BASE, num_layers=24, num_tokens=577)


def test_the_papers_figures():
    assert Schedule.from_alpha(0.3, 12).merge == (9, 8, 6, 5, 4, 3, 2, 2, 1, 1, 1, 1)
    assert not Schedule.from_alpha(0, 12).prunes
    assert (alpha_grid(BASE)[-1], alpha_grid(LARGE)[-1]) == (0.49, 0.27)
    assert BASE.candidate_points() == [0, 1, 2, 3, 5, 7, 9, 12, 13]


def test_costs():
    assert relative_cost(Schedule([13] * 12), BASE) == pytest.approx(0.59, abs=0.005)
    assert relative_cost(Schedule.from_alpha(0.49, 12), BASE) == pytest.approx(0.45, abs=0.005)


def test_counts_are_capped():
    assert token_counts(Schedule([999] * 12), BASE)[:4] == [197, 99, 50, 26]
    assert token_counts(Schedule(drop=[999] * 12), BASE)[1:] == [2] * 12


@pytest.mark.parametrize(
    "arguments",
    [{}, {"merge": [-1]}, {"merge": [1.5]}, {"merge": 3}, {"merge": [1], "drop": [1, 2]}],
)
def test_bad_counts(arguments):
    with pytest.raises(ValueError, match="Received"):
        Schedule(**arguments)


def test_wrong_depth():
    with pytest.raises(ValueError, match="12 blocks"):
        capped(Schedule([1] * 4), BASE)


@pytest.mark.parametrize("geometry", [BASE, LARGE, replace(BASE, num_layers=4, num_tokens=37)])
def test_the_default_levels_scales(geometry):
    unpruned = Schedule([0] * geometry.num_layers)
    levels = default_levels(
        [replace(MODEL, geometry=geometry, exported=geometry, schedule=unpruned)]
    )
    costs = [relative_cost(level.schedule, geometry) for level in levels]
    assert costs == sorted(costs, reverse=True)
    assert costs[0] == 1
    assert costs[-1] < 0.4
    assert all(capped(level.schedule, geometry) == level.schedule for level in levels)
