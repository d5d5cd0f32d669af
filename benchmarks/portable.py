"""The portable file: its agreement with Keras, its time against the bundle's, and in Chromium.

    python benchmarks/portable.py build BUNDLE FOLDER
    python benchmarks/portable.py accuracy BUNDLE FOLDER --images eval.csv
    python benchmarks/portable.py time BUNDLE FOLDER --images eval.csv
    python benchmarks/portable.py browser BUNDLE FOLDER --images eval.csv
    python benchmarks/portable.py page BUNDLE FOLDER --images eval.csv

`build` writes the files that the others read. For ViT-B, `accuracy` takes over ten minutes,
most of it in emulated float16.
`time` and `browser` take under a minute each, and need an idle machine. `page` compares the web
page's labels with the client's. It and `browser` need Chromium, the dependency group `web`, and
`npm install` in examples/web.
"""

import argparse
import hashlib
import sys
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.common import print_table
from keras_janus.core.defaults import schedule_for_cost
from keras_janus.core.terminal import track
from keras_janus.datasets.samples import list_images, load_samples
from keras_janus.runtime.registry import open_engine

WARM_UP = 2


def file_of(args, cost, quantize):
    return args.folder / f"{cost:g}-{quantize or 'float32'}.tflite"


def build(args):
    import keras_janus as kj
    from keras_janus.export.bundles import load_model

    model = load_model(str(args.bundle.folder))
    plans = [(args.cost, quantize) for quantize in (None, "float16", "int8")]
    for cost, quantize in [*plans, (1, args.bundle.manifest.quantize)]:
        path = file_of(args, cost, quantize)
        kj.export_tflite(kj.prune(model, cost=cost), path, quantize, portable=True)
        print(f"{path}: {path.stat().st_size / 1e6:.0f} MB")


def keras_classes(args, samples):
    """Keras's answers at this cost, kept in the folder for the next run."""
    import keras_janus as kj
    from keras_janus.export.bundles import load_model

    pixels = np.stack([sample.shot.pixels(args.bundle.manifest.model) for sample in samples])
    key = hashlib.sha256(pixels.tobytes() + args.bundle.manifest.model_hash.encode()).hexdigest()
    path = args.folder / f"keras-{args.cost:g}-{key[:12]}.npy"
    if not path.exists():
        model = kj.prune(load_model(str(args.bundle.folder)), cost=args.cost)
        logits = model.predict(model.preprocessing.normalize(pixels), batch_size=8, verbose=0)
        np.save(path, logits.argmax(axis=1))
    return np.load(path)


def accuracy(args):
    sys.path.append(str(Path(__file__).parents[1]))
    from keras_janus.export.tflite import runner
    from tests.portable.float16 import half_runner

    samples = load_samples(args.images, args.bundle.manifest, 10_000)
    labels = np.array([sample.label for sample in samples])
    wanted = keras_classes(args, samples)
    print(f"Keras, {len(samples)} images: top-1 {np.mean(wanted == labels):.2%}", flush=True)
    for quantize, start, count in [
        ("int8", runner, None),
        (None, runner, None),
        ("float16", runner, None),
        ("float16", half_runner, args.emulated),
    ]:
        path = file_of(args, args.cost, quantize)
        run = start(path.read_bytes(), num_threads=args.threads)
        got = [
            run(x.shot.pixels(args.bundle.manifest.model))["scores"].argmax()
            for x in track(samples[:count], path.name)
        ]
        top1, agreement = (np.mean(got == x[:count]) for x in (labels, wanted))
        name = path.name + " in float16 arithmetic" * (start is half_runner)
        print(f"{name}, {len(got)} images: top-1 {top1:.2%}, agreement {agreement:.2%}", flush=True)


def against_the_bundle(args):
    """From 8-bit pixels to the answer, with the two taking turns on each image."""
    manifest, rows = args.bundle.manifest, []
    engine = open_engine(args.bundle, "litert", args.threads, only=[None])
    samples = load_samples(args.images, manifest, args.rounds + WARM_UP)
    for cost in (args.cost, 1):
        path = file_of(args, cost, manifest.quantize)
        run = Interpreter(str(path), num_threads=args.threads).get_signature_runner()
        schedule = schedule_for_cost(manifest.geometry, cost)
        contenders = [
            lambda pixels, schedule=schedule: engine.run(manifest.model.frame(pixels), schedule),
            lambda pixels, run=run: run(pixels=pixels[None].astype(np.float32)),
        ]
        times = [
            [timed(function, x.shot.pixels(manifest.model)) for function in contenders]
            for x in samples
        ]
        bundle, portable = np.median(times[WARM_UP:], axis=0)
        rows.append([path.name, f"{bundle:.1f}", f"{portable:.1f}", f"{portable / bundle:.2f}"])
    print_table(["File", "Bundle ms", "Portable ms", "Ratio"], rows)


def timed(function, pixels):
    time.sleep(0.03)  # The other one's threads stop spinning.
    function(pixels)
    start = time.perf_counter()
    function(pixels)
    return (time.perf_counter() - start) * 1e3


def in_chromium(args):
    """The time that the page shows, from a decoded photo to the scores, on WebAssembly."""
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.portable.browser import chromium, classify, open_page, page_server

    paths = [file_of(args, cost, args.bundle.manifest.quantize) for cost in (args.cost, 1)]
    photos = [entry.path for entry in list_images(args.images)[: args.rounds + WARM_UP]]
    with page_server(paths[0]) as pruned, page_server(paths[1]) as whole, chromium() as browser:
        pages = [open_page(browser, url) for url in (pruned, whole)]
        shown = [[classify(page, photo)["time"] for page in pages] for photo in photos]
        print(f"Chromium {browser.version}")
    times = np.char.rstrip(shown[WARM_UP:], " ms").astype(float)
    spread = np.percentile(times, [50, 90], axis=0).T
    rows = [[path.name, *(f"{x:.0f}" for x in ms)] for path, ms in zip(paths, spread, strict=True)]
    print_table(["File", "Median ms", "90th percentile"], rows)


def page_labels(args):
    """The page on the unpruned file, against `classify` on the bundle, from the same photos."""
    sys.path.append(str(Path(__file__).parents[1]))
    from keras_janus import Client
    from tests.portable.browser import chromium, classify, open_page, page_server

    photos = [entry.path for entry in list_images(args.images)]
    with (
        page_server(file_of(args, 1, args.bundle.manifest.quantize)) as url,
        chromium() as browser,
        Client(args.bundle.folder, cost=1) as client,
    ):
        page = open_page(browser, url)
        same = [
            classify(page, photo)["label"] == client.classify(photo).label
            for photo in track(photos, "Photos")
        ]
        print(f"Chromium {browser.version}: the same label on {sum(same)} of {len(same)} photos")


def main():
    jobs = {
        "build": build,
        "accuracy": accuracy,
        "time": against_the_bundle,
        "browser": in_chromium,
        "page": page_labels,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    parser.add_argument("bundle", type=BundleFolder.open)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=Path)
    parser.add_argument("--cost", type=float, default=0.55)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--emulated", type=int, help="Images to run in float16. Default: all.")
    args = parser.parse_args()
    if args.job != "build" and not args.images:
        parser.error(f"{args.job} needs --images")
    jobs[args.job](args)


if __name__ == "__main__":
    main()
