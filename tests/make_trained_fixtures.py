"""Writes a fine-tuned model and its distilled bundle, by the commands of one release.

With that release's checkout first on PYTHONPATH:

python tests/make_trained_fixtures.py tests/data/formats/trained-COMMIT
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
from PIL import Image

import keras_janus as kj

COSTS = (1, 0.5, 0.3)


def run(*arguments):
    command = [sys.executable, "-m", "keras_janus", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=tempfile.gettempdir())


def paint(folder, seed):
    random = np.random.default_rng(seed)
    for channel, name in enumerate(("red", "green", "blue")):
        (folder / name).mkdir(parents=True)
        for index in range(40):
            coarse = random.integers(0, 200, (2, 2, 3)) + 55 * np.eye(3)[channel]
            picture = Image.fromarray(coarse.astype(np.uint8)).resize((40, 40))
            picture.save(folder / name / f"{index}.png")
    return folder


def main(folder, scratch):
    folder.mkdir(parents=True)
    keras.utils.set_random_seed(0)
    model = kj.ViT((32, 32, 3), 4, 2, 2, 16, 16, pooling="mean")
    positions = model.get_layer("embedding").positions
    positions.assign(np.random.default_rng(0).normal(size=positions.shape))
    model.save(scratch / "start.keras")
    photos, fresh = paint(scratch / "photos", 0), paint(scratch / "fresh", 1)
    tuned, bundle = folder / "tuned.keras", folder / "bundle"
    run("finetune", scratch / "start.keras", "--images", photos, "--out", tuned, "--minutes", 0.4)
    run("export", tuned, "--out", bundle, "--runtime", "onnx", "--quantize", "none")
    run("distill", bundle, "--images", photos, "--minutes", 1)
    run("calibrate", bundle, "--images", fresh, "--max-images", 12)
    (folder / "info.json").write_bytes(run("info", bundle, "--json").stdout)
    expected = {"picture": np.asarray(Image.open(fresh / "red" / "0.png"))}
    for cost in COSTS:
        with kj.Client(bundle, cost=cost, runtime="litert") as client:
            result = client.classify(expected["picture"])
        expected |= {f"logits {cost}": result.logits, f"variant {cost}": result.plan.variant or ""}
    np.savez_compressed(folder / "expected.npz", **expected)
    (bundle / ".keras-janus.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]).resolve(), Path(scratch))
