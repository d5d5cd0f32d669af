"""The state machine's guarantees, over random links, faults and orders of events."""

import functools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_janus.core.plan import Level
from keras_janus.core.profile import Line
from keras_janus.core.quality import Quality
from keras_janus.edge import frame as events
from keras_janus.edge.estimates import Exchange
from keras_janus.edge.frame import FrameMachine
from keras_janus.edge.options import Rules
from keras_janus.edge.strategy import Strategy
from tests.planning.support import SMALL, WITH_SMALL, connected, profile, strategy

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)
plans_for = functools.cache(strategy)
RULES = st.sampled_from(
    [{}, {"allow_images": False}, {"offload": "unsure"}, {"offload": "unsure", "point": 2}]
)
# What the server does with a frame: when it replies or fails, or else that it stays silent.
FATES = st.tuples(st.sampled_from([events.Replied, events.Failed, None]), st.floats(0, 500))


def play(planner, plans, start, deadline, fate, margin, slowdown=1):
    """Runs the ViT at `slowdown` times its profile. Returns the time of each answer."""
    frame, coming, answers = FrameMachine(planner, plans, start + deadline), {}, []
    frame.open(start)
    coming[events.Ready] = start, events.Ready()
    while coming:
        now, event = coming.pop(min(coming, key=lambda kind: coming[kind][0]))
        for action in frame.handle(now, event):
            match action:
                case events.Run(choice):
                    done = events.Computed(round(choice.size), margin)
                    slower = 1 if choice.plan.variant else slowdown
                    coming[events.Computed] = now + choice.edge_ms * slower, done
                case events.Send() if fate[0]:  # The last run was the one that packed.
                    exchange = Exchange(done.size, fate[1], choice.cloud_ms, choice.cloud_ms)
                    outcome = events.Failed() if fate[0] is events.Failed else fate[0](exchange)
                    coming[fate[0]] = now + fate[1] + choice.cloud_ms, outcome
                case events.SetTimer(at_ms):
                    coming[events.TimeUp] = max(at_ms, now), events.TimeUp()
                case events.Cancel():
                    coming.clear()
                case events.Probe():
                    planner.probed(now, Exchange(0, 20), Exchange(8192, 22))
                case events.Answer():
                    answers.append(now)
    return answers


@SEEDED
@given(RULES, st.floats(1.25, 6), st.lists(st.tuples(FATES, st.floats(0, 1)), max_size=12))
def test_one_answer_a_frame_and_in_time_whenever_an_edge_plan_is(rules, slack, frames):
    plans, planner = plans_for(**rules), connected()
    deadline = slack * plans.local.edge_ms.min()
    for index, (fate, margin) in enumerate(frames):
        (end,) = play(planner, plans, 1000 * index, deadline, fate, margin)
        assert end <= 1000 * index + deadline


@SEEDED
@given(
    RULES | st.sampled_from([{"cost": 0.5}, {"alpha": 0.2}, {"mean_cost": 0.125}, {"point": 3}]),
    st.floats(15, 900),
    st.lists(st.tuples(FATES, st.floats(0, 1), st.floats(0.8, 3.5)), max_size=12),
)
def test_with_a_small_network_no_slow_spell_and_no_link_makes_a_frame_late(rules, deadline, frames):
    plans, planner = plans_for(calibration=WITH_SMALL, **rules), connected()
    if not plans.rules.answers_first or plans.standby:
        deadline = min(deadline, 3.9 * plans.usual.edge_ms)  # Beyond that, none runs first.
    for index, (fate, margin, slowdown) in enumerate(frames):
        fresh = planner if index % 2 else connected()
        (end,) = play(fresh, plans, 1000 * index, deadline, fate, margin, slowdown)
        assert end <= 1000 * index + deadline


@pytest.mark.parametrize(("deadline", "first"), [(80, "edge"), (14, "standby")])
def test_with_time_for_both_the_image_goes_before_the_standby_runs(deadline, first):
    frame = FrameMachine(connected(), plans_for(calibration=WITH_SMALL), deadline)
    assert frame.open(0).name == (None if first == "edge" else "small")
    assert frame.handle(0, events.Ready())[-1].stage == first
    if first == "edge":
        send, run = frame.handle(1, events.Computed(9000))
        assert (type(send), run.stage) == (events.Send, "standby")
        assert frame.handle(5, events.Failed()) == []
        assert frame.handle(11, events.Computed())[-1].final.variant == "small"


@pytest.mark.parametrize(("left_ms", "variant"), [(45, "small"), (80, "medium")])
def test_a_network_that_cannot_be_stopped_starts_only_if_it_will_end_in_time(left_ms, variant):
    medium = replace(SMALL, name="medium", multiply_adds=4_000_000_000)
    levels = WITH_SMALL.plus([Level(medium, medium.schedule, Quality(0.9, 0.2, 400))])
    edge = profile(0.1)
    edge = replace(edge, stages=edge.stages | {"variant medium": Line(47)})
    plans = Strategy.of(levels, Rules(), edge, edge, None)
    assert connected().choose(plans, left_ms, plans.standby).plan.variant == variant


@pytest.mark.parametrize(
    ("rtt_ms", "left_ms", "sent", "cost"),
    [(20, None, True, 1), (20, 90, True, 1), (400, 300, False, 0.5), (400, 30, None, None)],
)
def test_the_second_opinion_is_the_better_one_in_the_time_left(rtt_ms, left_ms, sent, cost):
    plans = plans_for(calibration=WITH_SMALL, mean_cost=0.125)
    second = connected(rtt_ms, rtt_ms + 2).second_opinion(plans, plans.usual, left_ms)
    found = (bool(second.plan.codec), round(second.plan.cost, 1)) if second else (None, None)
    assert found == (sent, cost)


@SEEDED
@given(
    st.sampled_from([{}, {"policy": "janus"}, {"fallback": "on_failure"}, {"point": 3}]),
    st.floats(0.001, 400),
    st.lists(FATES, max_size=6),
)
def test_every_frame_is_answered_whatever_the_deadline(rules, deadline, fates):
    plans, planner = plans_for(**rules), connected()
    for index, fate in enumerate(fates):
        assert len(play(planner, plans, 1000 * index, deadline, fate, 1.0)) == 1


ANY_EVENT = st.sampled_from(
    [
        events.Ready(),
        events.Computed(9000, 0.0),
        events.Replied(Exchange(9000, 30, 10, 10)),
        events.Failed(),
        events.TimeUp(),
    ]
)


@SEEDED
@given(RULES, st.none() | st.floats(1, 400), st.lists(ANY_EVENT, max_size=12))
def test_stray_and_repeated_events_never_give_a_second_answer(rules, deadline, strays):
    frame, actions = FrameMachine(connected(), plans_for(**rules), deadline), []
    ending = [events.Ready(), *[events.Computed(9000, 0.0), events.TimeUp()] * 4]
    for time, event in enumerate([*strays, *ending]):
        actions += frame.handle(10.0 * time, event)
    kinds = list(map(type, actions))
    assert kinds.index(events.Answer) == len(kinds) - 1
    assert kinds.count(events.Send) <= 1


def test_an_unsure_frame_is_not_sent_once_packing_has_taken_its_time():
    planner = connected()
    frame = FrameMachine(planner, plans_for(offload="unsure"), 400)
    frame.handle(0, events.Ready())
    assert frame.handle(120, events.Computed(margin=0.0))[-1].choice.plan.codec
    assert list(map(type, frame.handle(399, events.Computed(9000)))) == [
        events.Cancel,
        events.Answer,
    ]
    assert planner.estimates.link_up


def test_an_unknown_frame_over_budget_keeps_its_first_answer():
    plans = plans_for(calibration=WITH_SMALL, mean_cost=0.125, codecs=None)
    for over_budget in (False, True):
        frame = FrameMachine(connected(), plans, None)
        frame.handle(0, events.Ready())
        last = frame.handle(10, events.Computed(margin=-1, over_budget=over_budget))[-1]
        assert isinstance(last, events.Answer) == over_budget
    assert (last.final.variant, last.cost) == ("small", plans.usual.plan.cost)


@pytest.mark.parametrize("fate", [events.Replied(Exchange(9000, 30, 10, 10)), events.Failed()])
def test_a_cut_frame_costs_one_pass_whichever_side_finishes_it(fate):
    frame = FrameMachine(connected(), plans_for(point=3), None)
    steps = [events.Ready(), events.Computed(9000), fate, events.Computed()]
    actions = [x for time, step in enumerate(steps) for x in frame.handle(60.0 * time, step)]
    assert actions[-1].cost == pytest.approx(1)


def test_a_stopped_run_counts_for_as_far_as_it_came():
    plans = plans_for(calibration=WITH_SMALL, codecs=None)
    frame = FrameMachine(connected(), plans, 400)
    frame.open(0)
    frame.handle(0, events.Ready())
    choice = frame.handle(10, events.Computed())[-1].choice
    answer = frame.handle(10 + choice.edge_ms / 2, events.TimeUp())[-1]
    assert answer.cost == pytest.approx(plans.standby.plan.cost + choice.plan.cost / 2)


def test_a_deadline_does_not_lower_the_first_level_under_a_stated_agreement():
    def first_cost(**rules):
        return connected().choose(plans_for(offload="unsure", **rules), 90).plan.cost

    assert first_cost() < 0.4 < first_cost(min_agreement=0.99)
