"""The controller that holds `mean_cost`, on margins that are drawn at random."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from keras_janus.edge.budget import Budget, OrderedBudget

FIRST = 0.0125


def cascade_for(mean_cost, second):
    """It spends just `mean_cost` on margins that are uniform from 0 to 1."""
    first, second = SimpleNamespace(cost=FIRST), SimpleNamespace(cost=second)
    return SimpleNamespace(first=first, second=second, threshold=(mean_cost - FIRST) / second.cost)


def admitted(mean_cost, second, margins):
    budget, cascade = Budget(mean_cost), cascade_for(mean_cost, second)
    return np.array([budget.admit(cascade, x) for x in margins])


@pytest.mark.parametrize(("mean_cost", "second"), [(0.05, 1), (0.08, 1), (0.125, 0.55), (0.3, 1)])
@pytest.mark.parametrize("harder", [3, 5])
def test_harder_frames_keep_the_mean_and_the_least_sure_get_the_passes(mean_cost, second, harder):
    threshold, ranks = cascade_for(mean_cost, second).threshold, []
    for seed in range(10):
        margins = np.random.default_rng(seed).random(600) / harder
        again = admitted(mean_cost, second, margins)
        assert 0.95 <= round((FIRST + second * again.mean()) / mean_cost, 6) <= 1.04
        ranks.append(np.mean(margins[again] < np.quantile(margins, 1.5 * threshold)))
    assert np.mean(ranks) > 1.5 / harder + 0.15  # First come, first served gives 1.5 / `harder`.


@pytest.mark.parametrize("margins", [np.zeros(600), np.random.default_rng(0).random(600)])
def test_doubtful_frames_count_too(margins):
    again = admitted(0.05, 1, margins - 2)
    assert FIRST + again.mean() == pytest.approx(0.05, rel=0.05)


def test_a_stream_within_its_budget_goes_by_the_threshold_alone():
    for seed in range(10):
        margins = 1.6 * np.random.default_rng(seed).random(600)
        expected = margins < cascade_for(0.125, 0.55).threshold
        assert admitted(0.125, 0.55, margins).tolist() == expected.tolist()


def test_a_new_clients_first_few_frames_get_their_second_pass():
    assert admitted(0.05, 1, [0.03] * 4).all()
    assert admitted(FIRST, 1, [0.5 - 2]).all()


def test_savings_pay_for_a_burst_but_not_for_ever():
    again = admitted(0.08, 1, [1] * 10_000 + [0.01] * 3000)[10_000:]
    assert again[:45].all()
    assert FIRST + again[100:].mean() == pytest.approx(0.08, rel=0.05)


def test_it_recovers_once_frames_are_easy_again():
    easy = 2 * np.random.default_rng(0).random(600)
    again = admitted(0.125, 0.55, [*np.zeros(300), *easy])[300:]
    assert again[100:].tolist() == (easy < cascade_for(0.125, 0.55).threshold)[100:].tolist()


def test_a_batch_is_admitted_in_order_whatever_its_threads_do():
    rng, cascade = np.random.default_rng(0), cascade_for(0.125, 0.55)
    tasks = [rng.random((rng.choice([0, 2, 2, 2]), 2)) for _ in range(300)]
    budget = OrderedBudget(Budget(0.125))

    def work(frames):
        found = []
        for margin, delay in frames:
            time.sleep(delay / 500)
            found.append(budget.admit(cascade, margin / 2))
        return found

    with ThreadPoolExecutor(6) as pool:
        found = list(filter(None, pool.map(partial(budget.run, work), budget.numbered(tasks))))
    for region in (0, 1):
        expected = admitted(0.125, 0.55, [x[region, 0] / 2 for x in tasks if len(x)])
        assert [row[region] for row in found] == expected.tolist()
