"""Splits a pretrained ViT, runs the edge half as a TFLite file, and finishes in Keras.

    python examples/split_and_export.py [PHOTO] [--quick]

It prints what crosses the cut, and the label: "military uniform" for the default photo. `--quick`
uses a tiny checkpoint with random weights, and downloads nothing.
"""

import argparse
import tempfile
from pathlib import Path

import matplotlib
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import keras_janus as kj

TINY = Path(__file__).parents[1] / "tests" / "data" / "checkpoints" / "vit"
PHOTO = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("photo", nargs="?", default=PHOTO)
parser.add_argument("--quick", action="store_true")
args = parser.parse_args()

model = kj.ViT.from_preset(TINY if args.quick else "google/vit-base-patch16-224")
edge, cloud = kj.split(model, 3, alpha=0.3)
with tempfile.TemporaryDirectory() as folder:
    path = kj.export_tflite(edge, Path(folder, "edge.tflite"), quantize="int8")
    run_edge = Interpreter(model_path=str(path)).get_signature_runner()
    cut = run_edge(images=model.preprocess(args.photo))
print("Across the cut:", {name: array.shape for name, array in cut.items()})
print("Label:", model.labels[np.argmax(cloud(cut))])
