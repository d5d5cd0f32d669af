import math
from dataclasses import replace

import numpy as np
import pytest

from keras_janus.core.schedule import capped, token_counts
from keras_janus.edge.estimates import Conditions, Spread
from keras_janus.edge.planner import least_alpha, least_loss
from tests.planning.support import BASE, DEFAULTS, JPEG_BYTES, TOKEN_BYTES, strategy

POINTS = [0, 1, 2, 3, 5, 7, 9, 12, 13]
# Times that keep to their predictions.
EXACT = Spread(0.002, 0, 1, 1, 1, 1)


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
        now = Conditions(10 ** rng.uniform(1, 4), rng.uniform(1, 150), True, rng.uniform(0, 40))
        yield now, rng.uniform(20, 300)


@pytest.mark.parametrize("allow_images", [True, False])
def test_the_papers_rule_against_brute_force(allow_images):
    table = strategy(policy="janus", allow_images=allow_images)
    points = POINTS[not allow_images :]
    for now, deadline in situations(60):
        tried = []
        for step in range(50):
            merges = [math.floor(2 ** (step * left / 100)) * (step > 0) for left in range(12)][::-1]
            tried.append((*min((latency(merges, p, now), p) for p in points), step / 100))
            if tried[-1][0] <= deadline:
                break
        time, point, alpha = tried[-1] if tried[-1][0] <= deadline else min(tried)
        now = replace(now, edge=EXACT, link=EXACT)
        choice = least_alpha(table, now, deadline)
        assert (choice.plan.point, choice.plan.alpha) == (point, alpha)
        reply_ms = now.reply_ms(choice.size, choice.cloud_ms) * (point < 13)
        assert choice.edge_ms + reply_ms == pytest.approx(time, abs=0.01)


@pytest.mark.parametrize("floor", [None, 0.95])
def test_with_exact_times_the_least_loss_is_the_best_plan_in_time(floor):
    table, accuracy = strategy(min_agreement=floor), DEFAULTS
    routes, hopeless = [(13, None, 1.0, 0.0)], 0
    routes += [(c.point, c.codec, c.quality.agreement, c.quality.loss) for c in accuracy.routes]
    for now, deadline in situations(60):
        plans = {
            (point, x.schedule, codec): (
                x.quality.loss + loss,
                latency(
                    x.schedule.merge, point, now, "jpeg90" if point else codec, x.schedule.drop
                ),
            )
            for x in accuracy.levels
            for point, codec, agreement, loss in routes
            if point in POINTS and x.quality.agreement * agreement >= (floor or 0)
        }
        exact = replace(now, edge=EXACT, link=EXACT)
        plan = least_loss(table, exact, deadline, race=False).plan
        loss, time = plans[plan.point, plan.schedule, plan.codec]
        if in_time := [each[0] for each in plans.values() if each[1] <= 0.96 * deadline]:
            assert time <= deadline
            assert loss <= min(in_time) + 0.004  # What the price of 100 kB is worth.
        elif (least := min(each[1] for each in plans.values())) > 1.04 * deadline:
            hopeless += 1  # Every plan is late, so only the small prices are left to choose by.
            fastest_edge = min(each[1] for key, each in plans.items() if key[0] == 13)
            assert least <= time <= fastest_edge + 1e-6
    assert hopeless > 3


def test_the_expected_loss_is_what_sampled_frames_lose():
    table, rng, deadline = strategy(), np.random.default_rng(0), 120.0
    now = Conditions(2000, 15, link=Spread(0.3, 0, 1, 1, 1, 1), edge=EXACT)
    replies = np.exp(rng.logistic(0, 0.3, 20_000))

    def sampled(choice):
        if choice.plan.codec is None:
            return choice.error if choice.edge_ms < deadline else 1.0
        room, ways = deadline - choice.edge_ms, table.fallbacks[choice.row]
        missed = np.mean(now.reply_ms(choice.size, choice.cloud_ms) * replies > room)
        instead = min(ways.error[ways.edge_ms < room], default=1.0)
        return choice.error + missed * max(instead - choice.error, 0)

    losses = [sampled(choice) for choice in (*table.local.choices, *table.remote.choices)]
    chosen = least_loss(table, now, deadline, race=True)
    assert chosen.plan.codec
    assert sampled(chosen) < min(losses) + 0.001 < np.median(losses) / 2


def test_no_deadline_prunes_nothing():
    table = strategy()
    assert not any(least_alpha(table, now, None).plan.schedule.prunes for now, _ in situations(20))


def test_fallbacks_keep_what_was_already_computed():
    table = strategy(allow_images=False)
    for choice in table.remote.choices:
        ways, done = table.fallbacks[choice.row], slice(choice.plan.point + 1)
        assert (np.diff(ways.edge_ms) > 0).all()
        for schedule in (way.plan.schedule for way in ways.choices):
            assert capped(schedule, BASE) == schedule
            assert (
                token_counts(schedule, BASE)[done] == token_counts(choice.plan.schedule, BASE)[done]
            )
    assert table.fallbacks[0].edge_ms[0] < table.fallbacks[0].edge_ms[-1] / 2
