import pytest

from keras_janus.planning.controller import PROBE_BYTES, Controller, Exchange
from keras_janus.planning.latency import Line
from keras_janus.planning.link import LinkEstimate
from tests.planning.support import scheduler


def connected(race=True):
    controller = Controller(scheduler(), race=race, insured=True)
    controller.probed(0, 20, Exchange(PROBE_BYTES, 22))
    return controller


def test_line_fit():
    line = Line.fit([10, 20, 40], [7, 12, 22])
    assert (line.base, line.slope, line.r2) == pytest.approx((2, 0.5, 1))


def test_bandwidth_is_the_harmonic_mean_without_the_round_trip():
    link = LinkEstimate()
    link.observe_ping(40)
    link.observe_transfer(0, 10_000, 140)
    link.observe_transfer(0, 10_000, 65)
    assert link.bytes_per_ms == pytest.approx(2 / (1 / 100 + 1 / 400))


def test_a_tiny_payload_does_not_lower_the_estimate():
    link = LinkEstimate(cold_start_mbps=8)
    link.observe_ping(40)
    link.observe_transfer(0, 200, 45)
    assert link.bytes_per_ms == pytest.approx(1000)


def test_the_race_starts_at_the_last_safe_moment():
    controller = connected()
    choice = controller.choose(160)
    fallback = controller.fallback(choice, 160)
    assert choice.plan.point == 0
    assert fallback.wait_ms > choice.remote_ms
    assert 0.85 * 160 < fallback.wait_ms + fallback.rescue.edge_ms < 160
    assert controller.rescue(choice, 160).edge_ms > fallback.rescue.edge_ms


@pytest.mark.parametrize(("race", "deadline"), [(False, 160), (True, 60)])
def test_without_a_race_it_waits_well_past_the_prediction(race, deadline):
    controller = connected(race)
    choice = controller.choose(deadline)
    assert controller.fallback(choice, deadline).wait_ms > 2 * choice.remote_ms + 50


def test_an_outage_is_left_by_probing():
    controller = connected()
    controller.unanswered(2000)
    offline = controller.choose(160)
    assert offline.plan.codec is None
    assert controller.start_probe(2001, offline, 160)
    assert not controller.start_probe(2500, offline, 160)
    controller.probe_failed(3001)
    assert controller.start_probe(3300, offline, 160)
    controller.probed(3350, 20, Exchange(PROBE_BYTES, 22))
    assert controller.choose(160).plan.point == 0


def test_no_probe_where_no_link_would_help():
    controller = connected()
    assert not controller.start_probe(5000, controller.choose(1000), 1000)


def test_a_throttled_edge_prunes_harder():
    controller = Controller(scheduler(), race=True, insured=True)
    before = controller.choose(280)
    for _ in range(3):
        controller.computed(100, 200)
    assert not before.plan.schedule.prunes
    assert controller.choose(280).edge_ms < 140
