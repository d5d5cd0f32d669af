"""Fine-tunes a pruned ViT-Ti, splits it, runs the edge half on LiteRT, and finishes in Keras.

    python examples/split_and_export.py [--quick]

It learns which way up a photo is. `--quick` takes a tiny random checkpoint and downloads nothing.
"""

import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from matplotlib.cbook import get_sample_data
from PIL import Image

import keras_janus as kj

keras.utils.set_random_seed(0)
photo = Image.open(get_sample_data("grace_hopper.jpg"))
corners, turns = np.random.randint(128, size=(80, 2)), np.arange(80) % 2
crops = [photo.crop((x, y, x + 384, y + 384)) for x, y in corners]
photos = [crop.rotate(180 * turn) for crop, turn in zip(crops, turns, strict=True)]

tiny = Path(__file__).parents[1] / "tests/data/checkpoints/vit"
preset = tiny if "--quick" in sys.argv else "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
model = kj.ViT.from_preset(preset, labels=["upright", "upside down"])
pruned = kj.prune(model, alpha=0.3)  # It shares its weights with `model`.
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
pruned.compile(kj.AccumAdam(1e-4, grad_accum_steps=3), loss)
pruned.fit(model.preprocess(photos[:64]), turns[:64], batch_size=4, verbose=2)

edge, cloud = kj.split(model, 3, 0.3)
with tempfile.TemporaryDirectory() as folder:
    path = kj.export_tflite(edge, Path(folder, "edge.tflite"), quantize="int8")
    run_edge = Interpreter(model_content=path.read_bytes()).get_signature_runner()
cut = run_edge(images=edge.preprocess(photos[64:]))
answers = np.argmax(cloud(cut), axis=1)
print("Across the cut:", {name: array.shape for name, array in cut.items()})
print("The first two held-out crops:", [cloud.labels[answer] for answer in answers[:2]])
print(f"Right: {np.sum(answers == turns[64:])} of {len(answers)}")
