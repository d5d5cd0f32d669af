"""`create` on users' own classes, beside what they would pick instead.

Eight labelled photos a class come from TRAIN. Half of TEST is given without labels, and the other
half is reported on. Each mode prints one JSON row, and works in the folder WORK.

    python benchmarks/create.py accuracy WORK --train TRAIN --test TEST --junk OTHER_PHOTOS
    python benchmarks/create.py camera WORK --scene VIDEO --junk OTHER_PHOTOS
    python benchmarks/create.py collect WORK
    python benchmarks/create.py finetune WORK
    python benchmarks/create.py speed WORK --threads 1

`plot ROWS` draws the mean over data sets of such rows, saved one a line, in docs/images/create.png.
"""

import argparse
import json
import resource
import shutil
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from device import cpu_name
from PIL import Image, ImageEnhance

import keras_janus as kj
from keras_janus.core.photo_record import unit
from keras_janus.media.folders import find_inputs

LABELLED, JUNK_TRIED, JUNK_ADDED, SCENE_FRAMES = 8, 100, 60, 600
SORTED = 30
SMALL_COST, MEAN_COST = 0.02, 0.08
MOBILENET, LAST_VECTOR = "timm/mobilenetv3_large_100.ra_in1k", 1280


def lay_out(args):
    """Copies the photos to `labelled/`, `unlabelled/` and `reported/`."""
    random, classes = np.random.default_rng(args.seed), defaultdict(list)
    for path in sorted(find_inputs(args.train)):
        classes[path.parent.name].append(path)
    chosen = [x[i] for x in classes.values() for i in random.permutation(len(x))[:LABELLED]]
    test = sorted(find_inputs(args.test))
    order = np.random.default_rng(args.seed).permutation(len(test))
    targets = {args.work / "labelled" / x.parent.name / x.name: x for x in chosen}
    for place, number in enumerate(order):
        path = test[number]
        name = (
            f"unlabelled/{number:04}"
            if place < len(test) // 2
            else f"reported/{path.parent.name}/{number:04}"
        )
        targets[args.work / f"{name}{path.suffix}"] = path
    for target, path in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def photos(args, name):
    return sorted(find_inputs(args.work / name))


def answers(bundle, paths, **rules):
    with kj.Client(bundle, **rules) as client:
        return list(client.classify_many(paths))


def top1(results, paths):
    return np.mean([x.label == path.parent.name for x, path in zip(results, paths, strict=True)])


def without_small_network(args):
    """SigLIP, taught the labelled photos alone."""
    if not (folder := args.work / "siglip").exists():
        bundle = kj.Bundle(shutil.copytree(args.work / "own", folder))
        bundle.remove(bundle.report()["variant"])
    return kj.Bundle(folder)


def frozen_peer(args, own):
    """The better of two discriminants on MobileNetV3: on its last vector, and on all its stages."""
    train, test = photos(args, "labelled"), photos(args, "reported")
    rows = [
        np.array([x.features for x in answers(own, each, cost=SMALL_COST)])
        for each in (train, test)
    ]
    names, classes = np.unique([x.parent.name for x in train], return_inverse=True)
    scores = []
    for columns in (slice(-LAST_VECTOR, None), slice(None)):
        known, new = (unit(x[:, columns]).astype(float) for x in rows)
        scale = known.std(axis=0) + 0.1 * known.std(axis=0).mean()
        known, new = known / scale, new / scale
        means = np.array([known[classes == c].mean(axis=0) for c in range(len(names))])
        within = np.cov((known - means[classes]).T)
        kernel = np.linalg.solve(within + within.diagonal().mean() * np.eye(len(within)), means.T)
        guesses = names[(new @ kernel - np.vecdot(means, kernel.T) / 2).argmax(axis=1)]
        scores.append(np.mean(guesses == [x.parent.name for x in test]))
    return max(scores)


def accuracy(args):
    lay_out(args)
    started, folder = time.monotonic(), args.work / "own"
    own = kj.Bundle.create(folder, args.work / "labelled", unlabelled=args.work / "unlabelled")
    row = {
        "photos": len(photos(args, "labelled")) + len(photos(args, "unlabelled")),
        "create_seconds": time.monotonic() - started,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "report": own.report(),
    }
    paths, junk = photos(args, "reported"), sorted(find_inputs(args.junk))[100 : 100 + JUNK_TRIED]
    for name, bundle, rules in (
        ("siglip", without_small_network(args), {}),
        ("default", own, {}),
        ("mean_cost", own, {"mean_cost": MEAN_COST}),
        ("small", own, {"cost": SMALL_COST}),
        ("large", own, {"cost": 1}),
    ):
        results = answers(bundle, paths, **rules)
        row[name] = {
            "top1": top1(results, paths),
            "cost": np.mean([x.cost for x in results]),
            "known_kept": np.mean([not x.unknown for x in results]),
            "junk_refused": np.mean([x.unknown for x in answers(bundle, junk, **rules)]),
        }
    return row | {"reported": len(paths), "frozen_mobilenet": frozen_peer(args, own)}


def camera(args):
    """Adds frames of a fixed camera's empty scene, under changing light, and junk."""
    from keras_janus.media.video import read_frames

    (folder := args.work / "camera").mkdir(exist_ok=True)
    frames = [
        Image.fromarray(np.asarray(x[1]))
        for _, x in zip(range(10), read_frames(args.scene), strict=False)
    ]
    for number in range(SCENE_FRAMES):
        light = ImageEnhance.Brightness(frames[number % len(frames)])
        light.enhance(0.8 + 0.4 * number / SCENE_FRAMES).save(folder / f"scene-{number:03}.jpg")
    for path in sorted(find_inputs(args.junk))[:JUNK_ADDED]:
        shutil.copy(path, folder)
    bundle = kj.Bundle(shutil.copytree(args.work / "own", args.work / "spoilt", dirs_exist_ok=True))
    bundle.teach(unlabelled=folder)
    paths, junk = photos(args, "reported"), sorted(find_inputs(args.junk))[100 : 100 + JUNK_TRIED]
    refused = np.mean([x.unknown for x in answers(bundle, junk)])
    return {
        "top1": top1(answers(bundle, paths), paths),
        "junk_refused": refused,
        "report": bundle.report(),
    }


def collect(args):
    """One round in the field, from the labelled photos alone: watch, sort the hardest, teach.

    Half of the reported photos are the stream, and the other half judge. The user is simulated.
    """
    paths, folder = photos(args, "reported"), args.work / "collected"
    shown, judged = paths[::2], paths[1::2]
    bundle = kj.Bundle.create(args.work / "field", args.work / "labelled")

    def figures():
        results = answers(bundle, judged)
        again = np.mean(["second_pass" in x.stages_ms for x in results])
        return {"top1": top1(results, judged), "second_share": again}

    def thumbnail(path):
        return np.asarray(Image.open(path).convert("RGB").resize((16, 16)), float)

    before, order = figures(), np.random.default_rng(0).permutation(len(shown))
    with kj.Client(bundle) as client:
        frames = (np.asarray(Image.open(shown[i]).convert("RGB")) for i in order)
        list(client.stream(frames, collect=folder))
    saved = sorted(folder.glob("*.jpg"), key=lambda x: -int(x.name.split("_")[-2].split("-")[1]))
    sources = np.array(list(map(thumbnail, shown)))
    for path in saved[:SORTED]:
        source = shown[np.abs(sources - thumbnail(path)).sum(axis=(1, 2, 3)).argmin()]
        (target := folder / source.parent.name).mkdir(exist_ok=True)
        path.rename(target / path.name)
    bundle.teach(folder, unlabelled=folder)
    return {"frames": len(shown), "collected": len(saved), "before": before, "after": figures()}


def finetune(args):
    """MobileNetV3 trained on the labelled photos: a new head, and then all but its batch norms.

    The best epoch on the reported photos counts, which favours this peer.
    """
    import keras

    from keras_janus.models.loading import load_network

    network, train, test = (
        load_network(MOBILENET),
        photos(args, "labelled"),
        photos(args, "reported"),
    )
    names, classes = np.unique([x.parent.name for x in train], return_inverse=True)
    truths, prepare = np.searchsorted(names, [x.parent.name for x in test]), network.preprocessing
    x, new = (
        prepare.normalize(np.stack(list(map(prepare.pixels, each)))) for each in (train, test)
    )
    keras.utils.set_random_seed(args.seed)
    head, body = keras.layers.Dense(len(names)), network.backbone
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    probe = keras.Sequential([keras.Input((LAST_VECTOR,)), keras.layers.Dropout(0.2), head])
    probe.compile(keras.optimizers.Adam(3e-3), loss)
    probe.fit(body.predict(x, verbose=0), classes, 32, epochs=60, verbose=0)
    for layer in body.layers:
        layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
    model = keras.Sequential(
        [keras.Input(x.shape[1:]), keras.layers.RandomFlip("horizontal"), body, probe]
    )
    model.compile(keras.optimizers.Adam(5e-5), loss, metrics=["accuracy"])
    epochs = int(np.clip(2000 // len(x), 3, 10))
    checks = {"validation_data": (new, truths), "validation_freq": max(epochs // 3, 1)}
    history = model.fit(x, classes, 16, epochs=epochs, verbose=0, **checks).history
    return {"fine_tuned_mobilenet": max(history["val_accuracy"]), "epochs": epochs}


def speed(args):
    """From a file to its answer, in turns. SigLIP alone counts on the faster of its runtimes."""
    paths, own = photos(args, "reported"), kj.Bundle(args.work / "own")
    paths = [paths[i] for i in np.random.default_rng(0).permutation(len(paths))[: args.frames]]
    plain = without_small_network(args)
    runtimes = ["litert", *["onnx"] * any(x["role"] == "onnx" for x in plain.info()["files"])]
    cases = {f"siglip_{name}": (plain, {"runtime": name}) for name in runtimes}
    cases |= {"default": (own, {}), "mean_cost": (own, {"mean_cost": MEAN_COST})}
    cases |= {"small": (own, {"cost": SMALL_COST})}
    times = defaultdict(list)
    with ExitStack() as stack:
        clients = {
            name: stack.enter_context(kj.Client(bundle, threads=args.threads, **rules))
            for name, (bundle, rules) in cases.items()
        }
        for start in range(0, len(paths), 25):
            for name, client in clients.items():  # SigLIP's time hardly depends on the photo.
                for path in paths[start : start + (3 if name.startswith("siglip") else 25)]:
                    times[name].append(client.classify(path).latency_ms)
    ms = {name: np.mean(each) for name, each in times.items()}
    peer = min(value for name, value in ms.items() if name.startswith("siglip"))
    return {
        "cpu": cpu_name(),
        "threads": args.threads,
        "ms": ms,
        "speedup": {k: peer / x for k, x in ms.items()},
    }


def plot(args):
    from matplotlib.figure import Figure

    rows = list(map(json.loads, args.work.read_text().splitlines()))
    tests = [row for row in rows if row["mode"] == "accuracy"]
    times = [row["ms"] for row in rows if row["mode"] == "speed" and row["threads"] == 1]

    def point(name):
        ms = [min(x for key, x in each.items() if key.startswith(name)) for each in times]
        return np.mean(ms), 100 * np.mean([row[name]["top1"] for row in tests])

    ours = {"Small network": "small", "mean_cost=0.08": "mean_cost", "Default": "default"}
    ours = {label: point(name) for label, name in ours.items()}
    frozen = point("small")[0], 100 * np.mean([row["frozen_mobilenet"] for row in tests])
    peers = {"MobileNetV3": frozen, "SigLIP": point("siglip")}
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*ours.values(), strict=True), "o-", color="#0072B2", label="create")
    axes.plot(
        *zip(*peers.values(), strict=True), "s", color="#D55E00", label="Labelled photos only"
    )
    for label, place in (ours | peers).items():
        axes.annotate(label, place, xytext=(0, 7), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="Mean ms a photo, on one thread", ylabel="Mean top-1 (%)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(0.15)
    axes.legend(loc="lower right")
    figure.savefig(path := Path("docs/images/create.png"), dpi=110)
    return {"wrote": str(path)}


def main():
    modes = {mode.__name__: mode for mode in (accuracy, camera, collect, finetune, speed, plot)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=modes)
    parser.add_argument("work", type=Path)
    for flag in ("--train", "--test", "--junk", "--scene"):
        parser.add_argument(flag, type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--frames", type=int, default=400)
    args = parser.parse_args()
    print(json.dumps({"mode": args.mode, "work": args.work.name} | modes[args.mode](args)))


if __name__ == "__main__":
    main()
