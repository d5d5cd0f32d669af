"""ViT-B on ImageNet, from the file to the answer: our cascades and levels beside stock models."""

from contextlib import ExitStack

import numpy as np

import keras_janus as kj
from benchmarks.measure import in_turns
from benchmarks.own_classes import answers
from benchmarks.peers import MODELS, Stock, opened
from benchmarks.workspace import SMALL_COST

MEAN_COST, HARD_PHOTOS, LEVEL_PHOTOS = 0.125, 600, 200
CASCADES = [{"mean_cost": x} for x in (0.25, MEAN_COST, 0.08)] + [{"cost": SMALL_COST}]


def cascades(work):
    photos, labels = work.imagenet()
    yield from compared(work, "imagenet", MODELS, CASCADES, photos, labels, threads=1)
    yield from compared(work, "imagenet", ["ViT-B"], CASCADES[1:2], photos, labels, threads=2)
    hard = answers(work.vit_b(), work.photos("unlabelled")[:HARD_PHOTOS], mean_cost=MEAN_COST)
    spent = np.mean([result.cost for result in hard])
    yield "hard", {"photos": len(hard), "mean_cost": MEAN_COST, "spent": spent}


def levels(work):
    photos, labels = (each[:LEVEL_PHOTOS] for each in work.imagenet())
    settings = [{"cost": 1}, {"cost": 0.7}, {"cost": 0.5}, {"alpha": 0.49}, {"cost": 0.4}]
    yield from compared(work, "levels", ["ViT-B"], settings, photos, labels, threads=1)


def compared(work, table, models, settings, photos, labels, threads):
    """Speed is over stock ViT-B's. On more threads than one, that is only timed."""
    contenders = {}
    for model in models:
        runtime, run = Stock(model, work).fastest(threads)
        contenders[model, runtime] = lambda photo, run=run: run(opened(photo)).argmax()
    large = next(key for key in contenders if key[0] == "ViT-B")
    with ExitStack() as stack:
        for rules in settings:
            client = stack.enter_context(kj.Client(work.vit_b(), threads=threads, **rules))
            how = ", ".join(f"{key}={value}" for key, value in rules.items())
            contenders["Ours", how] = lambda photo, client=client: client.classify(photo).index
        laps = in_turns(contenders, photos, sampled=[large] if threads > 1 else [])
    for (model, how), each in laps.items():
        top1 = np.mean(each.results == labels) if len(each.results) == len(labels) else None
        row = {"model": model, "how": how, "threads": threads, "top1": top1, "ms": each.mean}
        speed = laps[large].mean / each.mean
        yield table, row | {"p95_ms": np.percentile(each.ms, 95), "speed": speed}
