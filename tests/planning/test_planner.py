from dataclasses import replace

import numpy as np
import pytest

from keras_janus.core.plan import Calibration, Cascade, Level, Plan, Route
from keras_janus.core.profile import Line
from keras_janus.core.quality import EXACT, Quality
from keras_janus.edge.estimates import Conditions, Exchange, edge_spread
from keras_janus.edge.options import Rules, least_agreement
from tests.planning.support import DEFAULTS, SMALL, connected, strategy

DEFAULT = strategy()


def test_line_fit():
    line = Line.fit([10, 20, 40], [7, 12, 22])
    assert (line.base, line.slope, line.r2) == pytest.approx((2, 0.5, 1))


def test_bandwidth_is_the_harmonic_mean_without_the_round_trip():
    link = Conditions()
    link.pinged(40)
    link.exchanged(0, Exchange(10_000, 140))
    link.exchanged(0, Exchange(10_000, 65))
    assert link.bytes_per_ms == pytest.approx(2 / (1 / 100 + 1 / 400))


def test_a_tiny_payload_does_not_lower_the_estimate():
    link = Conditions(bytes_per_ms=1000)
    link.pinged(40)
    link.exchanged(0, Exchange(200, 45))
    assert link.bytes_per_ms == pytest.approx(1000)


def test_the_spread_learns_the_share_of_slow_times():
    learnt, ratios = edge_spread(), np.tile([1.0] * 9 + [2.0], 100)
    for ratio in ratios:
        learnt.observe(ratio)
    assert learnt.beyond(np.array([0.5, 1.5, 3])) == pytest.approx([1, 0.1, 0], abs=0.015)
    assert 1 < learnt.exceeded_by(0.2) < 1.1 < 1.9 < learnt.exceeded_by(0.05) < 2.1


def wait_and_reply(planner, plans, deadline):
    choice = planner.choose(plans, deadline)
    reply_ms = planner.estimates.reply_ms(choice.size, choice.cloud_ms)
    return choice, planner.wait_ms(plans, choice, deadline, reply_ms), reply_ms


def test_the_race_starts_after_the_reply_is_due_and_ends_in_time():
    planner = connected()
    choice, wait_ms, reply_ms = wait_and_reply(planner, DEFAULT, 180)
    fallback = planner.fallback(DEFAULT, choice, 180 - wait_ms)
    assert choice.plan.point == 0
    assert reply_ms < wait_ms < 180 - fallback.edge_ms
    assert planner.fallback(DEFAULT, choice, 180).error < fallback.error


@pytest.mark.parametrize(("fallback", "deadline"), [("on_failure", 160), ("race", 60)])
def test_without_a_race_it_waits_well_past_the_prediction(fallback, deadline):
    _, wait_ms, reply_ms = wait_and_reply(connected(), strategy(fallback=fallback), deadline)
    assert wait_ms > 2 * reply_ms + 50


def test_an_outage_is_left_by_probing():
    planner = connected()
    planner.unanswered(2000, 150, 40)
    assert planner.choose(DEFAULT, 160).plan.codec is None
    assert planner.probe(DEFAULT, 2001, 160)
    assert planner.probe(DEFAULT, 2500, 160) is None
    planner.probe_failed(3001)
    assert planner.probe(DEFAULT, 3300, 160)
    planner.probed(3350, Exchange(0, 20), Exchange(8192, 22))
    assert planner.choose(DEFAULT, 160).plan.point == 0


def test_no_probe_where_no_link_would_help():
    assert connected().probe(DEFAULT, 5000, 1000) is None


def test_a_slower_or_unsteady_edge_prunes_harder_and_recovers():
    alone, planner = strategy(codecs=None), connected()

    def planned_after(ratios):
        for ratio in ratios:
            choice = planner.choose(alone, 200)
            planner.estimates.computed(choice, choice.edge_ms * ratio)
        return planner.choose(alone, 200).edge_ms

    steady = planned_after([1] * 50)
    assert 200 / 1.5 < steady < 200
    assert planned_after([1, 1, 1, 1, 1.6] * 10 + [1] * 10) < 200 / 1.6
    assert planned_after([2] * 8) < 100
    assert planned_after([1] * 2000) >= steady


def calibrated():
    """The half-cost level agrees on 94% of 1,000 images, and a second opinion helps as listed."""
    whole, half = DEFAULTS.levels[0], next(x for x in DEFAULTS.levels if x.cost <= 0.5)
    half = replace(half, quality=Quality(0.94, 0.03, 1000, 0.926))
    seconds = [Plan(whole), *(Plan(whole, Route(0, x, EXACT)) for x in ("jpeg95", "jpeg90"))]
    cascades = tuple(
        Cascade(half, share, second, share, agreement, images=1000)
        for share, *agreements in [
            (0.05, 0.975, 0.965, 0.96),
            (0.10, 0.985, 0.975, 0.965),
            (0.14, 0.990, 0.980, 0.968),
            (0.30, 0.999, 0.985, 0.972),
        ]
        for second, agreement in zip(seconds, agreements, strict=True)
    )
    return Calibration((whole, half), DEFAULTS.routes, cascades)


@pytest.mark.parametrize(
    ("target", "codec", "margin", "alone"),
    [(None, "jpeg95", 0.1, 0.14), (0.94, "jpeg90", 0.05, 0.05), (0.99, "jpeg95", 0.3, 0.3)],
)
def test_the_threshold_with_the_fewest_bytes_that_reaches_the_target(target, codec, margin, alone):
    plans = strategy(calibration=calibrated(), offload="unsure", min_agreement=target)
    assert plans.codecs == [codec]
    asking, passing = plans.usual.cascades
    assert (asking.threshold, passing.threshold) == (margin, alone)
    assert (least_agreement(asking) < (target or 0.96)) == (target == 0.99)


@pytest.mark.parametrize(("images", "codec"), [(48, "jpeg95"), (1000, "jpeg50")])
def test_a_codec_that_was_lucky_on_few_images_is_not_trusted_with_unsure_frames(images, codec):
    accuracy, lucky = calibrated(), Quality(47 / 48, 0.05, images)
    codecs = tuple(replace(x, quality=lucky) if x.codec == "jpeg50" else x for x in accuracy.routes)
    plans = strategy(calibration=replace(accuracy, routes=codecs), offload="unsure")
    assert plans.codecs == [codec]


def test_min_agreement_goes_by_the_lower_bound():
    def levels(floor):
        return len(strategy(calibration=calibrated(), min_agreement=floor).local)

    assert (levels(0.92), levels(0.93)) == (2, 1)


def test_a_cost_takes_the_most_accurate_level_within_it():
    accuracy = calibrated().plus([Level(SMALL, SMALL.schedule, Quality(0.95, 0.02, 100))])
    for cost, point, variant in [(1, None, None), (0.6, None, "small"), (0.6, 2, None)]:
        plans = strategy(calibration=accuracy, cost=cost, point=point)
        assert plans.remote.choices[0].plan.cost <= cost
        assert {choice.plan.variant for choice in plans.remote.choices} == {None}
        assert [x.plan.variant for x in plans.local.choices[:1]] == [variant] * (not point)


@pytest.mark.parametrize(("target", "threshold"), [(None, 0.2), (0.93, 0.4)])
def test_a_default_cascade_may_end_on_a_pruned_level(target, threshold):
    """Its measured rows count, though the small network diverges less on the average frame."""
    small = Level(SMALL, SMALL.schedule, Quality(0.85, 0.001, 1000))
    half = Plan(next(x for x in DEFAULTS.levels if x.cost <= 0.5))
    rows = [Cascade(small, x, half, x, y, images=1000) for x, y in ((0.2, 0.92), (0.4, 0.96))]
    calibration = replace(DEFAULTS.plus([small], rows), default=rows[0])
    rules = vars(Rules(min_agreement=target).for_bundle(calibration))
    plans = strategy(calibration=calibration, codecs=None, **rules)
    assert plans.usual.cascades[-1].threshold == threshold
    assert connected().second_opinion(plans, plans.usual, None).plan == half
