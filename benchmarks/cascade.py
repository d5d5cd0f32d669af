"""Top-1 against mean time, from the file to the answer: our cascades beside stock models.

    pip install -e . --group evaluator
    python benchmarks/cascade.py accuracy imagenet BUNDLE --images eval.csv --fit calibration.csv
    python benchmarks/cascade.py time imagenet BUNDLE --images eval.csv --fit calibration.csv
    python benchmarks/cascade.py time groceries BUNDLE --images half.csv --fit calibration.csv \\
        --train grocery/train
    python benchmarks/cascade.py plot imagenet groceries

`accuracy` converts each stock model for four runtimes and keeps their answers. It takes about
twenty minutes, and may share the machine. `time` needs an idle one for a few minutes: it takes each
model's fastest runtime, and has all contenders answer every image, in turns of twenty. NNCF
calibrates on `--fit`. With `--train`, a stock model stays frozen, under a discriminant fitted to
those photos. `--brief` keeps to ViT-B's peer, the cascade by hand, ours and the bare runtime.
"""

import argparse
import functools
import hashlib
import itertools
import json
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from device import cpu_name
from peers import FLOAT, MODELS, Peers, opened
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.core.task import SOFTMAX
from keras_janus.core.terminal import track
from keras_janus.datasets.samples import labelled_entries
from keras_janus.training.heads import fit_linear

TURN = 20
SPIN_SECONDS = 0.1  # A runtime's threads spin for a while after a run.
NNCF_IMAGES = 100
SMALL, LARGE = "MobileNetV3", "ViT-B"


def labelled(source, manifest):
    chosen, classes = labelled_entries(source, manifest)
    return [entry.path for entry in chosen.photos], np.array(classes)


class Stock:
    """One stock model on each runtime, from an opened image to its logits."""

    def __init__(self, name, args):
        photos = labelled_entries(args.fit, args.bundle.manifest, label_column="none")[0].photos
        self.name, self._args = name, args
        self._peers = Peers(name, args.threads, [x.path for x in photos[:NNCF_IMAGES]])
        self.runtimes = list(self._peers.all())
        self._raw = functools.cache(lambda runtime: self._peers.all()[runtime]())

    def classifier(self, runtime):
        run, prepare = self._raw(runtime), self._peers.prepare
        if not self._args.train:
            return lambda image: run(prepare(image))[0]
        paths, classes = labelled(self._args.train, self._args.bundle.manifest)
        features, held = self._outputs(runtime, paths, 1), np.arange(len(paths)) % 10 == 0
        kernel, bias = fit_linear(
            features, classes, features[held], classes[held], max(classes) + 1
        )
        return lambda image: run(prepare(image))[1] @ kernel + bias

    def logits(self, runtime, paths):
        return self._outputs(runtime, paths, 0)

    def answer(self, runtime, path):
        return self._output(runtime, path, 0).argmax()

    def quick_ms(self, runtime, paths):
        run, image = self._raw(runtime), self._peers.prepare(paths[0])
        time.sleep(SPIN_SECONDS)
        return float(min(timed(run, image)[0] for _ in range(12)))

    def _outputs(self, runtime, paths, which):
        images = track(paths, f"{self.name}, {runtime}")
        return np.array([self._output(runtime, path, which) for path in images])

    def _output(self, runtime, path, which):
        key = hashlib.sha256(repr([runtime, which]).encode() + path.read_bytes()).hexdigest()
        if not (kept := self._peers.folder / f"{key[:16]}.npy").exists():
            np.save(kept, self._raw(runtime)(self._peers.prepare(path))[which])
        return np.load(kept)


def timed(function, argument):
    started = time.perf_counter()
    result = function(argument)
    return 1e3 * (time.perf_counter() - started), result


def by_hand(small, large, ms, paths, labels, top1):
    """The fastest pair of runtimes and threshold that reach `top1` on these very images."""
    least_ms, best = np.inf, None
    pairs = itertools.product(*(sorted(x.runtimes, key=ms[x.name].get) for x in (small, large)))
    for pair in pairs:
        first = small.logits(pair[0], paths)
        margins, answers = SOFTMAX.margin(first), first.argmax(1)
        asked = np.zeros(len(paths), bool)
        for threshold in (*np.sort(margins), 2):
            unsure = margins < threshold
            mean_ms = ms[small.name][pair[0]] + unsure.mean() * ms[large.name][pair[1]]
            if mean_ms >= least_ms:
                break
            for index in np.flatnonzero(unsure & ~asked):
                answers[index], asked[index] = large.answer(pair[1], paths[index]), True
            if np.mean(answers == labels) >= top1:
                least_ms, best = mean_ms, (pair, threshold, unsure.mean())
    if not best:
        return {}
    pair, threshold, share = best
    first, second = small.classifier(pair[0]), large.classifier(pair[1])

    def answer(path):
        logits = first(image := opened(path))
        return (second(image) if SOFTMAX.margin(logits) < threshold else logits).argmax()

    return {("By hand", f"{pair[0]}, then {pair[1]} for {share:.1%}"): answer}


def bare_runtime(bundle, threads):
    """Our small network's own file on LiteRT, after a plain resize."""
    network = next(x for x in bundle.manifest.networks if x.geometry is None)
    recipe, (side, _) = network.preprocessing, network.preprocessing.size
    interpreter = Interpreter(str(bundle.file(network.role)), num_threads=threads)
    run, resample = (
        interpreter.get_signature_runner(),
        Image.Resampling[recipe.interpolation.upper()],
    )
    mean, std = (np.tile(np.float32(x), side) for x in (recipe.mean, recipe.std))
    gain, offset = np.float32(recipe.scale) / std, -mean / std

    def answer(path):
        image = opened(path)
        size = [int((recipe.resize or side) * n / min(image.size)) for n in image.size]
        left, top = (round((n - side) / 2) for n in size)
        rows = np.asarray(image.resize(size, resample).crop((left, top, left + side, top + side)))
        pixels = (rows.reshape(side, -1) * gain + offset).reshape(1, side, side, 3)
        return run(pixels=pixels)["logits"].argmax()

    return answer


def in_turns(contenders, paths):
    """Each contender's milliseconds and answers. An untimed frame starts each turn."""
    laps = {name: [] for name in contenders}
    for start in track(range(0, len(paths), TURN), "Timing"):
        for name, answer in contenders.items():
            time.sleep(SPIN_SECONDS)
            answer(paths[start - 1])
            laps[name] += [timed(answer, path) for path in paths[start : start + TURN]]
    return {name: np.transpose(each) for name, each in laps.items()}


def print_accuracy(stocks, paths, labels):
    for stock in stocks:
        for runtime in stock.runtimes:
            top1 = np.mean(stock.logits(runtime, paths).argmax(1) == labels)
            print(f"{stock.name}, {runtime}: {top1:.2%}", flush=True)


def measure(args):
    paths, labels = labelled(args.images, args.bundle.manifest)
    stocks = {name: Stock(name, args) for name in ((SMALL, LARGE) if args.brief else MODELS)}
    if args.what == "accuracy" and not args.train:
        print_accuracy(stocks.values(), paths, labels)
        return
    ms = {k: {x: stock.quick_ms(x, paths) for x in stock.runtimes} for k, stock in stocks.items()}
    print("From the pixels, in ms:", json.dumps(ms, indent=1))
    contenders = {}
    for name, stock in stocks.items():
        run = stock.classifier(fastest := min(ms[name], key=ms[name].get))
        contenders[name, fastest] = lambda path, run=run: run(opened(path)).argmax()
    if args.what == "accuracy":  # The discriminants' features are now kept.
        return
    settings = [{"mean_cost": x} for x in args.mean_costs]
    if not args.brief:
        small = min(level["cost"] for level in kj.Bundle(args.bundle.folder).info()["levels"])
        settings = [{"cost": small}, *settings, {"cost": 0.5}, {}]
    latest = {}  # By photo: a client's budget may decide otherwise the second time round.

    def ours(client, noted, path):
        noted[path] = result = client.classify(path)
        return result.index

    for rules in settings:
        client = kj.Client(args.bundle.folder, threads=args.threads, **rules)
        name = ", ".join(f"{key} {value:.3g}" for key, value in rules.items()) or "unpruned"
        is_headline = rules.get("mean_cost") == args.headline
        contenders["Ours", name] = functools.partial(ours, client, latest if is_headline else {})
        if is_headline:
            headline = "Ours", name
            top1 = np.mean(list(map(contenders[headline], paths)) == labels)
    contenders["Bare", "the small network's file"] = bare_runtime(args.bundle, args.threads)
    if not args.train:
        contenders |= by_hand(stocks[SMALL], stocks[LARGE], ms, paths, labels, top1)
    found = in_turns(contenders, paths)
    again = np.array(["second_pass" in latest[path].stages_ms for path in paths])
    unpruned = found.get(("Ours", "unpruned"))
    reference = unpruned[1] if args.train else stocks[LARGE].logits(FLOAT, paths).argmax(1)
    against = unpruned[0] if args.train else next(x[0] for k, x in found.items() if k[0] == LARGE)
    rows = [
        {
            "model": name[0],
            "how": name[1],
            "top1": np.mean(answers == labels),
            "agreement": np.mean(answers == reference),
            "mean_ms": times.mean(),
            "p95_ms": np.percentile(times, 95),
            "speed": against.mean() / times.mean(),
        }
        for name, (times, answers) in found.items()
    ]
    print(f"{cpu_name()}, {args.threads} threads, {len(paths)} images")
    print("| Model | How | Top-1 | Agreement | Mean ms | p95 ms | Speed |\n" + "|---" * 7 + "|")
    form = "| {model} | {how} | {top1:.2%} | {agreement:.2%} | {mean_ms:.1f} | {p95_ms:.1f} |"
    print(*(f"{form.format(**row)} {row['speed']:.2f} |" for row in rows), sep="\n")
    sure, bare = (
        found[k][0][~again].mean() for k in (headline, ("Bare", "the small network's file"))
    )
    slow_ms = found[headline][0][again].mean()
    print(f"{headline[1]}: {again.mean():.1%} second passes, of {slow_ms:.1f} ms a frame")
    print(f"A sure frame: {sure:.2f} ms, {sure / bare:.3f} times the bare runtime's {bare:.2f}")
    Path("build", f"cascade-{args.names[0]}.json").write_text(json.dumps(rows))


def plot(args):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.2 * len(args.names), 4.2), layout="constrained")
    for axes, name in zip(
        figure.subplots(1, len(args.names), squeeze=False)[0], args.names, strict=True
    ):
        rows = json.loads(Path("build", f"cascade-{name}.json").read_text())
        own = {x["how"]: (x["mean_ms"], 100 * x["top1"]) for x in rows if x["model"] == "Ours"}
        axes.plot(*own.pop("cost 0.5"), "o", color="#0072B2", mfc="w", label="Pruning alone", ms=5)
        ours = sorted(own.values())
        axes.plot(*zip(*ours, strict=True), "o-", color="#0072B2", label="Our cascades", ms=5)
        for row in (row for row in rows if row["model"] not in ("Ours", "Bare")):
            place = row["mean_ms"], 100 * row["top1"]
            axes.plot(*place, "s", color="#555", ms=5)
            axes.annotate(
                row["model"], place, (0, -12), textcoords="offset points", ha="center", size=8
            )
        axes.plot([], [], "s", color="#555", ms=5, label="Stock models")
        axes.set(xscale="log", xlabel="Mean ms from the file to the answer", ylabel="Top-1 (%)")
        ticks = [
            x
            for x in (2, 3, 5, 10, 20, 30, 50, 100, 200)
            if ours[0][0] / 1.5 < x < 1.5 * ours[-1][0]
        ]
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_title(name, fontsize=10)
        axes.minorticks_off()
        axes.margins(0.1)
        axes.grid(alpha=0.25)
        axes.legend(loc="lower right", frameon=False, fontsize=9)
    figure.savefig(args.plot, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["accuracy", "time", "plot"])
    parser.add_argument("names", nargs="+", help="Of the results; then, to measure, the bundle.")
    parser.add_argument("--images", type=Path)
    parser.add_argument("--fit", type=Path, help="ImageNet photos, for NNCF")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--train", type=Path, help="labelled photos of the bundle's classes")
    either.add_argument("--brief", action="store_true", help="too few contenders for a plot")
    parser.add_argument("--mean-costs", type=float, nargs="+", default=[0.05, 0.08, 0.125, 0.25])
    parser.add_argument("--headline", type=float, default=0.125, help="one of the mean costs")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--plot", type=Path, default=Path("build/cascades.png"))
    args = parser.parse_args()
    if args.what == "plot":
        plot(args)
    elif len(args.names) == 2 and args.images and args.fit and args.headline in args.mean_costs:
        args.bundle = BundleFolder.open(args.names[1])
        measure(args)
    else:
        parser.error("give a name, a bundle, --images, --fit, and a headline among the mean costs")


if __name__ == "__main__":
    main()
