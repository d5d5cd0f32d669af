"""Which level serves a cost, and what is said of one that was never measured."""

from dataclasses import replace

import pytest

from keras_janus.bundle.calibration import default_calibration
from keras_janus.core.defaults import family_of
from keras_janus.core.geometry import Geometry
from keras_janus.core.network import Origin
from keras_janus.core.plan import Level, below_measured, level_for_cost
from keras_janus.core.quality import Quality
from keras_janus.edge.notices import warn_of_setup
from tests.planning.support import DEFAULTS, MODEL, connected, strategy

DINOV2 = {"patch_size": 14, "layer_scale": True}


def networks(architecture):
    whole, *smaller = (
        Geometry(12, 1 + (x // 14) ** 2, 1, 384, 1536, False) for x in (224, 196, 154)
    )
    model = replace(MODEL, geometry=whole, exported=whole, family=family_of(architecture))
    sizes = zip(("196", "154"), smaller, strict=True)
    return model, *(replace(model, name=k, origin=Origin.RESIZED, geometry=x) for k, x in sizes)


def student(cost, quality):
    geometry = replace(MODEL.geometry, num_tokens=101)
    network = replace(MODEL, name="student", origin=Origin.DISTILLED, geometry=geometry)
    return Level(network, network.schedule_for(cost), quality)


def test_a_cost_takes_the_best_measured_level_or_else_its_own_schedule():
    levels, distilled = DEFAULTS.levels, student(0.3, Quality(0.95, 0.02, 100))
    assert 0.74 < level_for_cost(levels, 0.75).cost <= 0.75
    assert level_for_cost([*levels, distilled], 0.4) == distilled
    assert level_for_cost([*levels, distilled], 1) == levels[0]
    for cost in (0, 1.5, float("nan"), "0.5"):
        with pytest.raises(ValueError, match="`cost` must be from"):
            level_for_cost(levels, cost)


def test_a_prior_never_outranks_a_measurement_at_its_cost():
    """A sharp head gives a large divergence, even where nine answers in ten are the same."""
    sharp = student(0.5, Quality(0.9, 1.5, 100))
    levels = below_measured(DEFAULTS.plus([sharp]).levels)
    assert level_for_cost(levels, 0.5) == sharp
    assert level_for_cost(levels, 0.8).network == MODEL
    assert below_measured(levels) == levels  # As when they are stored, and read again.


@pytest.mark.parametrize(
    ("architecture", "names"),
    [
        ({"patch_size": 14}, [None] * 5),
        (DINOV2, [None, "196", "154", "154", "154"]),
        ({"patch_size": 14, "pooling": "attention"}, [None, None, None, "154", "154"]),
    ],
)
def test_a_family_that_minds_merging_keeps_to_a_lower_resolution(architecture, names):
    levels, costs = default_calibration(networks(architecture)).levels, (0.7, 0.6, 0.5, 0.3, 0.25)
    chosen = [level_for_cost(levels, cost) for cost in costs]
    assert [level.network.name for level in chosen] == names
    assert all(cost - 0.04 < x.cost <= cost for x, cost in zip(chosen, costs, strict=True))
    assert [x.cost for x in levels] == sorted({x.cost for x in levels}, reverse=True)


@pytest.mark.parametrize("cost", [None, 0.3, 0.29])
def test_no_deadline_makes_dinov2_merge_alone_where_that_ruins_it(cost):
    plans = strategy(calibration=default_calibration(networks(DINOV2)), cost=cost)
    table = plans
    ways = [*table.local.choices, *table.remote.choices]
    ways += [way for each in table.fallbacks for way in each.choices]
    assert min(way.plan.cost for way in ways) <= 0.3
    assert all(way.plan.variant or way.plan.cost > 0.6 for way in ways)


@pytest.mark.parametrize(
    ("rules", "warned"),
    [({"cost": 0.3}, False), ({"cost": 0.25}, True), ({"cost": 0.3, "point": 2}, True)],
)
def test_a_cost_beyond_the_levels_is_warned_of(rules, warned, caplog):
    calibration = default_calibration(networks(DINOV2))
    warn_of_setup("bundle", calibration, strategy(calibration=calibration, **rules))
    assert ("may be poor" in caplog.text) == warned


def test_a_lossy_codec_that_was_not_measured_promises_nothing():
    plans = strategy(calibration=replace(DEFAULTS, routes=()), point=4)
    quality = connected().choose(plans, None).plan.quality
    assert quality.agreement < 1
    assert not quality.known
