"""`create` on users' own classes, beside SigLIP and MobileNetV3 from the labelled photos alone."""

import shutil
from contextlib import ExitStack

import numpy as np

import keras_janus as kj
from benchmarks.measure import command, in_turns
from benchmarks.workspace import OWN_SETS, SMALL_COST

ON_TWO_THREADS, LAST_VECTOR = 120, 1280


def create(work):
    for name in OWN_SETS:
        work.split(name)
        usage = work.create(name, path := work.fresh(f"{name}/own"))
        report = kj.Bundle(path).report()
        low, high = report["accuracy_interval"]
        row = {"set": name, "labelled": report["lessons"], "unlabelled": report["unlabelled"]}
        expected = {
            "expected_top1": report["accuracy"],
            "interval": f"{low:.0%} to {high:.0%}",
        }
        command("tflite", path, "--out", portable := work.fresh("portable") / "own.tflite")
        sizes = {"peak_MB": usage.peak_mb, "tflite_MB": portable.stat().st_size / 1e6}
        yield "create", row | {"seconds": usage.seconds} | sizes | expected


def cascades(work):
    for name in OWN_SETS:
        photos, own, siglip = reported(work, name), work.own(name), taught_siglip(work, name)
        peers = {"SigLIP": accuracy(answers(siglip, photos, runtime="litert"), photos)}
        peers["MobileNetV3"] = {"top1": frozen_mobilenet(work, name)}
        contenders = {
            "litert": (siglip, {"runtime": "litert"}),
            "onnx": (siglip, {"runtime": "onnx"}),
            "Default": (own, {}),
            "Default, with ONNX Runtime": (with_onnx(work, name), {"runtime": "onnx"}),
            "mean_cost=0.08": (own, {"mean_cost": 0.08}),
            "Small network": (own, {"cost": SMALL_COST}),
        }
        for threads, shown in ((1, photos), (2, photos[:ON_TWO_THREADS])):
            laps = timed(contenders, shown, threads)
            large_ms = min(laps.pop(runtime).mean for runtime in ("litert", "onnx"))
            rows = {"SigLIP": peers["SigLIP"] | {"ms": large_ms}}
            rows |= {k: accuracy(x.results, shown) | {"ms": x.mean} for k, x in laps.items()}
            rows["MobileNetV3"] = peers["MobileNetV3"] | {"ms": laps["Small network"].mean}
            for model, row in rows.items():
                figures = row if threads == 1 else {"ms": row["ms"]}
                heading = {"set": name, "model": model, "threads": threads}
                yield "own", heading | figures | {"speed": large_ms / row["ms"]}


def timed(contenders, photos, threads):
    """SigLIP's time does not depend on the photo, so it gets few."""
    with ExitStack() as stack:
        calls = {
            model: stack.enter_context(kj.Client(bundle, threads=threads, **rules)).classify
            for model, (bundle, rules) in contenders.items()
        }
        return in_turns(calls, photos, turn=40, sampled=("litert", "onnx"))


def reported(work, name):
    """In a random order, which their names give."""
    return sorted(work.photos(work.split(name) / "reported"), key=lambda path: path.name)


def answers(bundle, photos, **rules):
    with kj.Client(bundle, **rules) as client:
        return list(client.classify_many(photos))


def accuracy(results, photos):
    right = [x.label == photo.parent.name for x, photo in zip(results, photos, strict=True)]
    return {
        "top1": np.mean(right),
        "known_kept": np.mean([not x.unknown for x in results]),
        "second_passes": np.mean(["second_pass" in x.stages_ms for x in results]),
    }


def with_onnx(work, name):
    def make(path):
        command("export", work.own(name), "--out", path, "--runtime", "onnx")

    return work.made(f"{name}/onnx", make)


def taught_siglip(work, name):
    """Without its small network, a bundle uses no unlabelled photo."""

    def make(path):
        bundle = kj.Bundle(shutil.copytree(with_onnx(work, name), path))
        bundle.remove(bundle.report()["variant"])

    return work.made(f"{name}/siglip", make)


def frozen_mobilenet(work, name):
    """The top-1 of the better of two discriminants: on its last vector, and on all its stages."""
    train, test = work.photos(work.split(name) / "labelled"), reported(work, name)
    rows = [
        np.array([x.features for x in answers(work.own(name), photos, cost=SMALL_COST)], float)
        for photos in (train, test)
    ]
    names, classes = np.unique([x.parent.name for x in train], return_inverse=True)
    scores = []
    for columns in (slice(-LAST_VECTOR, None), slice(None)):
        known, new = (x[:, columns] for x in rows)
        scale = known.std(axis=0) + 0.1 * known.std(axis=0).mean()
        known, new = known / scale, new / scale
        means = np.array([known[classes == c].mean(axis=0) for c in range(len(names))])
        within = np.cov((known - means[classes]).T)
        kernel = np.linalg.solve(within + within.diagonal().mean() * np.eye(len(within)), means.T)
        guesses = names[(new @ kernel - np.vecdot(means, kernel.T) / 2).argmax(axis=1)]
        scores.append(np.mean(guesses == [x.parent.name for x in test]))
    return max(scores)
