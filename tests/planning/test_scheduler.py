import math

import numpy as np
import pytest

from keras_janus.core.defaults import default_accuracy
from keras_janus.core.schedule import Schedule, capped, token_counts
from keras_janus.planning.scheduler import Conditions
from tests.planning.support import BASE, JPEG_BYTES, TOKEN_BYTES, scheduler

POINTS = [0, 1, 2, 3, 5, 7, 9, 12, 13]


def latency(merges, point, now, jpeg="jpeg90", drops=(0,) * 12):
    tokens, total, size = 197, 0.0, JPEG_BYTES[jpeg]
    for block, (wanted, dropped) in enumerate(zip(merges, drops, strict=True), 1):
        after = tokens - dropped - min(wanted, (tokens - dropped - 1) // 2)
        total += (0.1 if block <= point else 0.005) * (tokens + after) / 2
        tokens = after
        size = tokens * TOKEN_BYTES if block == point else size
    return total + (now.rtt_ms + now.queue_ms + size / now.bytes_per_ms) * (point < 13)


def situations(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        now = Conditions(10 ** rng.uniform(1, 4), rng.uniform(1, 150), rng.uniform(0, 40))
        yield now, rng.uniform(20, 300)


@pytest.mark.parametrize("allow_images", [True, False])
def test_the_papers_rule_against_brute_force(allow_images):
    ours, points = scheduler(policy="janus", allow_images=allow_images), POINTS[not allow_images :]
    for now, deadline in situations(60):
        tried = []
        for step in range(50):
            merges = [math.floor(2 ** (step * left / 100)) * (step > 0) for left in range(12)][::-1]
            tried.append((*min((latency(merges, p, now), p) for p in points), step / 100))
            if tried[-1][0] <= deadline:
                break
        time, point, alpha = tried[-1] if tried[-1][0] <= deadline else min(tried)
        choice = ours.choose(now, deadline)
        assert (choice.plan.point, choice.plan.alpha) == (point, alpha)
        assert choice.total_ms == pytest.approx(time)


@pytest.mark.parametrize("floor", [None, 0.95])
def test_the_most_accurate_plan_against_brute_force(floor):
    ours, accuracy = scheduler(min_agreement=floor), default_accuracy(BASE)
    routes = [(13, None, 1.0, 0.0)]
    routes += [(c.point, c.codec, c.quality.agreement, c.quality.loss) for c in accuracy.codecs]
    for now, deadline in situations(60):
        plans = [
            (
                rung.quality.loss + loss,
                latency(
                    rung.schedule.merge,
                    point,
                    now,
                    "jpeg90" if point else codec,
                    rung.schedule.drop,
                ),
                (point, rung.schedule, codec),
            )
            for rung in accuracy.ladder
            for point, codec, agreement, loss in routes
            if point in POINTS and rung.quality.agreement * agreement >= (floor or 0)
        ]
        in_time = [plan for plan in plans if plan[1] <= deadline]
        best = min(in_time, key=lambda p: p[:2]) if in_time else min(plans, key=lambda p: p[1])
        plan = ours.choose(now, deadline).plan
        assert (plan.point, plan.schedule, plan.codec) == best[2]


def test_no_deadline_prunes_nothing():
    for now, _ in situations(20):
        assert not scheduler().choose(now, None).plan.schedule.prunes


def test_rescues_keep_what_was_already_computed():
    ours = scheduler(allow_images=False)
    plan = ours.choose(Conditions(5000, 5), 80).plan
    rescues = ours.rescues(plan)
    assert 0 < plan.point < 13
    assert rescues[-1].edge_ms < rescues[0].edge_ms / 2
    for rescue in rescues:
        schedule: Schedule = rescue.plan.schedule
        assert capped(schedule, BASE) == schedule
        done = slice(plan.point + 1)
        assert token_counts(schedule, BASE)[done] == token_counts(plan.schedule, BASE)[done]
