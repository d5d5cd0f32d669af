import pytest

from keras_janus.core.profile import Line
from keras_janus.planning.controller import PROBE_BYTES, Controller, Exchange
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


def unsteady(jumps):
    controller = connected()
    for pace in [1] * 30 + [1.4, *[1] * 30] * jumps:
        controller.computed(100, 100 * pace)
    return controller


def test_headroom_grows_with_an_unsteady_edge_and_shrinks_again():
    def planned_ms(controller):
        controller.unanswered(0)
        return controller.choose(200).edge_ms

    assert planned_ms(unsteady(1)) == planned_ms(unsteady(0)) > 200 / 1.4
    controller = unsteady(2)
    assert planned_ms(controller) < 200 / 1.4
    for _ in range(256):
        controller.computed(100, 100)
    assert planned_ms(controller) == planned_ms(unsteady(0))


def test_an_edge_that_is_only_likely_to_be_in_time_starts_at_once():
    controller = unsteady(2)
    budget = 1.2 * controller.rescue(controller.choose(1), 1).edge_ms
    choice = controller.choose(budget)
    assert choice.plan.point == 0
    assert controller.fallback(choice, budget).wait_ms == 0


def test_a_server_no_better_than_a_likely_edge_is_not_used():
    controller = Controller(scheduler(cloud=0.1), race=True, insured=True)
    controller.probed(0, 1, Exchange(PROBE_BYTES, 1.1))
    remote = controller.scheduler.choose(controller.estimate(), 1, remote_only=True)
    budget = 1.2 * remote.total_ms
    controller.computed(100, 100)
    controller.computed(100, 200)  # The edge is no longer safe, but still likely.
    assert controller.choose(budget).plan.codec is None
    for _ in range(3):
        controller.computed(100, 200)
    assert controller.choose(budget).plan.point == 0


def test_a_frame_that_may_be_late_is_not_ruined_for_a_millisecond():
    def plan(insured):
        controller = Controller(scheduler(), race=True, insured=insured)
        controller.probed(0, 50, Exchange(PROBE_BYTES, 51))
        return controller.choose(60)

    fastest, ours = plan(insured=False), plan(insured=True)
    assert 60 < fastest.total_ms < ours.total_ms < fastest.total_ms + 3
    assert ours.rank < fastest.rank / 2
