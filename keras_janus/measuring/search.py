"""A greedy search for the merge and drop counts that cost the least accuracy.

From the model's own schedule, each step tries pruning harder at every block, and keeps the change
that distorts the output least for the work that it saves. Each rung then has to beat the default
ladder's, so a search that had time for few images does no harm.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_janus.core.defaults import default_accuracy
from keras_janus.core.geometry import Geometry
from keras_janus.core.progress import Journal, Track
from keras_janus.core.schedule import Schedule, cap_counts, relative_cost, token_counts
from keras_janus.datasets.image_lists import Sample
from keras_janus.measuring.measure import Bench

RUNG_COSTS = (0.9, 0.8, 0.7, 0.6, 0.55, 0.5, 0.45, 0.4, 0.35, 0.3)
_CONTEST_STEPS = 4  # A contest between two rungs sees as many images as this many steps.
_STEP = 0.034
_LARGEST_CUT = 0.4
_DROP_TRIALS = 2
_LEADING_CLASSES = 10


def runs_per_image(geometry: Geometry) -> float:
    """About how many unpruned runs the whole search takes for each image that a step sees."""
    return 8 * geometry.num_layers + 2 * _CONTEST_STEPS * sum(RUNG_COSTS)


def search_ladder(
    bench: Bench,
    samples: Sequence[Sample],
    reference: np.ndarray,
    per_step: int,
    journal: Journal,
    track: Track,
) -> list[Schedule]:
    """One schedule for each of `RUNG_COSTS` that the model can reach, costliest first."""
    geometry, own, numbers = bench.geometry, bench.manifest.schedule, itertools.count()
    defaults = [rung.schedule for rung in default_accuracy(geometry).ladder]

    def step(work: Callable[..., Any], images: int, *args: Any) -> Schedule:
        # Each step sees other images, so that no few of them steer the whole search.
        number = next(numbers)
        chosen = np.random.default_rng(number).permutation(len(samples))[:images]
        subset = [samples[i] for i in chosen], reference[chosen]
        return Schedule(
            **journal.step(f"search {number}", lambda: work(bench, *subset, *args).get_config())
        )

    ladder = [own if own.prunes else Schedule(own.merge, method="weighted")]
    for target in track(RUNG_COSTS, "Searching schedules"):
        current = ladder[-1]
        while relative_cost(current, geometry) > target:
            current, former = step(_step, per_step, current, target), current
            if current == former:
                break
        if current != ladder[-1]:
            rival = next((s for s in defaults if relative_cost(s, geometry) <= target), current)
            ladder.append(step(_contest, _CONTEST_STEPS * per_step, current, rival))
    return ladder[1:]


def _contest(
    bench: Bench,
    samples: Sequence[Sample],
    reference: np.ndarray,
    searched: Schedule,
    default: Schedule,
) -> Schedule:
    """`searched` if it distorts less than `default` by more than one standard error."""
    ours, theirs = (_distortion(bench.logits(samples, s), reference) for s in (searched, default))
    gain = theirs - ours
    return searched if gain.mean() > gain.std() / np.sqrt(len(gain)) else default


def _step(
    bench: Bench, samples: Sequence[Sample], reference: np.ndarray, current: Schedule, target: float
) -> Schedule:
    geometry, cost = bench.geometry, relative_cost(current, bench.geometry)
    goal = target if cost - target < 1.5 * _STEP else cost - _STEP

    def rank(blocks: Sequence[int], drop: bool) -> list[tuple[float, int, Schedule]]:
        trials = [(b, _harder(current, geometry, b, drop, goal)) for b in blocks]
        trials = [(block, trial) for block, trial in trials if trial != current]
        if not trials:
            return []
        added = _added_distortion(bench, samples, reference, current, trials)
        return [
            (float(extra) / max(cost - relative_cost(trial, geometry), 1e-9), block, trial)
            for extra, (block, trial) in zip(added, trials, strict=True)
        ]

    merges = rank(range(geometry.num_layers - (not geometry.pools_patches)), drop=False)
    merges.sort(key=lambda entry: entry[0])
    # Dropping seldom wins, and only where merging is cheap too.
    ranked = merges + rank([block for _, block, _ in merges[:_DROP_TRIALS]], drop=True)
    return min(ranked, key=lambda entry: entry[0])[2] if ranked else current


def _harder(base: Schedule, geometry: Geometry, block: int, drop: bool, goal: float) -> Schedule:
    """`base` with enough more taken at `block` to cost `goal`. Later blocks keep their share."""
    before = np.array(token_counts(base, geometry)[:-1]) - geometry.num_special
    trial = base
    for extra in range(1, max(int(_LARGEST_CUT * before[block]), 1) + 1):
        tokens, counts = geometry.num_tokens, []
        for index, (merges, drops) in enumerate(zip(base.merge, base.drop, strict=True)):
            scale = (tokens - geometry.num_special) / before[index]
            wanted = [round(merges * scale), round(drops * scale)]
            wanted[drop] += extra * (index == block)
            counts.append(cap_counts(tokens, geometry.num_special, *wanted))
            tokens -= sum(counts[-1])
        merged, dropped = zip(*counts, strict=True)
        trial = Schedule(merged, dropped, base.method)
        if relative_cost(trial, geometry) <= goal:
            break
    return trial if relative_cost(trial, geometry) < relative_cost(base, geometry) else base


def _added_distortion(
    bench: Bench,
    samples: Sequence[Sample],
    reference: np.ndarray,
    base: Schedule,
    trials: Sequence[tuple[int, Schedule]],
) -> np.ndarray:
    """How much each trial, which equals `base` before its block, adds to `base`'s distortion."""
    added = np.zeros(len(trials))
    for sample, wanted in zip(samples, reference, strict=True):
        states = [bench.frame(sample)]
        for point in range(1, bench.geometry.edge_only + 1):
            states.append(bench.engine.run(states[-1], base, point))
        outputs = [bench.engine.run(states[block], trial).values for block, trial in trials]
        distortion = _distortion(np.array([states[-1].values, *outputs]), wanted[None])
        added += distortion[1:] - distortion[0]
    return added / len(samples)


def _distortion(logits: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The variance of the errors in each row's leading logits.

    Unlike agreement or KL, it learns from the images whose class is clear too, so few are enough.
    """
    leading = reference.argsort(axis=1)[:, -_LEADING_CLASSES:]
    errors = np.take_along_axis(logits - reference, leading, axis=1)
    return errors.var(axis=1) if errors.shape[1] > 1 else errors[:, 0] ** 2
