"""Searches the pruning schedules of a bundle's model, and compares them with the default ones.

    python benchmarks/search_schedules.py BUNDLE --images search/ --held-out eval.csv

Each step tries merging harder at every block, and dropping at the best two, and keeps the change
that adds the least loss for the work that it saves. Schedules like these are in core/defaults.py.
"""

import argparse
from pathlib import Path

import numpy as np

from keras_janus.bundle.folder import Bundle
from keras_janus.core.defaults import DEFAULT_COSTS, schedule_for_cost
from keras_janus.core.outputs import agreement, divergence
from keras_janus.core.schedule import Schedule, cap_counts, relative_cost, token_counts
from keras_janus.datasets.image_lists import load_samples
from keras_janus.measuring.measure import Bench
from keras_janus.runtime.registry import open_engine

STEP = 0.05
LARGEST_CUT = 0.45


def harder(base, geometry, block, drop, goal):
    """`base` with enough more taken at `block` to cost `goal`. Later blocks keep their share."""
    before = np.array(token_counts(base, geometry)[:-1]) - geometry.num_special
    for extra in range(1, max(int(LARGEST_CUT * before[block]), 1) + 1):
        tokens, counts = geometry.num_tokens, []
        for index, (merges, drops) in enumerate(zip(base.merge, base.drop, strict=True)):
            scale = (tokens - geometry.num_special) / before[index]
            wanted = [round(merges * scale), round(drops * scale)]
            wanted[drop] += extra * (index == block)
            counts.append(cap_counts(tokens, geometry.num_special, *wanted))
            tokens -= sum(counts[-1])
        trial = Schedule(*zip(*counts, strict=True), base.method)
        if relative_cost(trial, geometry) <= goal:
            break
    return trial


def step(bench, samples, current, target):
    geometry, now = bench.geometry, bench.on_edge(current)
    goal = target if now.cost - target < 1.5 * STEP else now.cost - STEP

    def ranked(blocks, drop):
        plans = {b: bench.on_edge(harder(current, geometry, b, drop, goal)) for b in blocks}
        plans = {block: plan for block, plan in plans.items() if plan.cost < now.cost}
        logits = bench.logits(samples, [bench.exported, now, *plans.values()])
        before, *after = divergence(logits[1:], logits[:1], bench.manifest.output_kind).mean(axis=1)
        return sorted(
            ((loss - before) / (now.cost - plan.cost), block, drop, plan.schedule)
            for loss, (block, plan) in zip(after, plans.items(), strict=True)
        )

    merges = ranked(range(geometry.num_layers - (not geometry.pools_patches)), False)
    return min(merges + ranked([block for _, block, *_ in merges[:2]], True))[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=Bundle.open)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--held-out", type=Path, required=True)
    parser.add_argument("--held-out-images", type=int, default=100)
    parser.add_argument("--images-per-step", type=int, default=8)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    manifest, rng = args.bundle.manifest, np.random.default_rng(0)
    bench = Bench(manifest, open_engine(args.bundle, threads=args.threads))
    samples = load_samples(args.images, manifest, 20 * args.images_per_step)
    current, plans = Schedule(manifest.schedule.merge, manifest.schedule.drop, "weighted"), []
    for cost in DEFAULT_COSTS:
        while manifest.cost(current) > cost:
            chosen = rng.permutation(len(samples))[: args.images_per_step]
            current = step(bench, [samples[i] for i in chosen], current, cost)
        print(f"{cost}: merge {list(current.merge)}, drop {list(current.drop)}", flush=True)
        plans += [bench.on_edge(current), bench.on_edge(schedule_for_cost(bench.geometry, cost))]
    held_out = load_samples(args.held_out, manifest, args.held_out_images)
    logits = bench.logits(held_out, [bench.exported, *plans])
    found = agreement(logits[1:], logits[:1], manifest.output_kind).mean(axis=1).reshape(-1, 2)
    for cost, (searched, default) in zip(DEFAULT_COSTS, found, strict=True):
        print(f"{cost}: agreement {searched:.4f} searched, {default:.4f} by default")


if __name__ == "__main__":
    main()
