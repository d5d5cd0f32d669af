"""Answering first: agreement, frames sent, bytes and work, with a real server and without one.

    python benchmarks/unsure.py CALIBRATED_BUNDLE --images eval.csv

The images must not be calibration's. Agreement is with the bundle's unpruned model. No figure
depends on the machine's speed. It takes a few minutes.
"""

import argparse
from pathlib import Path

import numpy as np

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cloud.server import ServerProcess
from keras_janus.core.terminal import track
from keras_janus.datasets.samples import list_images


def answers(bundle, paths, *server, **arguments):
    with kj.Client(bundle.folder, *server, **arguments) as client:
        return [client.classify(path) for path in track(paths, "Classifying")]


def row(name, results, reference, first_cost):
    agreement = np.mean([a.index == b.index for a, b in zip(results, reference, strict=True)])
    again = np.mean([result.plan.cost * ("second_pass" in result.stages_ms) for result in results])
    sizes = np.array([result.bytes_sent for result in results])
    codecs = {result.plan.codec for result in results} - {None}
    cells = f"{agreement:.2%}", f"{np.mean(sizes > 0):.1%}", f"{sizes.mean() / 1e3:.1f}"
    print("|", " | ".join([name, *cells, f"{first_cost + again:.2f}", " ".join(codecs)]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=BundleFolder.open)
    parser.add_argument("--images", type=Path, required=True)
    args = parser.parse_args()
    bundle, paths = args.bundle, [entry.path for entry in list_images(args.images)]
    distilled = [x["cost"] for x in kj.Bundle(bundle.folder).info()["levels"] if x["distilled"]]
    firsts = [(0.5, None), *([(max(distilled), 0.95)] if distilled else [])]
    reference = answers(bundle, paths)
    print("| Setting | Agreement | Sent | kB a frame | Edge's work | Codec |\n" + "|---" * 6 + "|")
    with ServerProcess(bundle.folder, "--engine", "litert") as server:
        for cost, target in firsts:
            for url in (server.url, None):
                arguments = {"offload": "unsure", "cost": cost, "min_agreement": target}
                results = answers(bundle, paths, url, **arguments)
                name = f"cost {cost:.2f}, target {target or 0.96}, {'a' if url else 'no'} server"
                row(name, results, reference, min(result.plan.cost for result in results))
        row("Every frame as a JPEG", answers(bundle, paths, server.url, point=0), reference, 0)


if __name__ == "__main__":
    main()
