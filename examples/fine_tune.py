"""Fine-tune a ViT in your own Keras loop, with KerasCV's RandAugment and gradient accumulation.

    pip install ".[examples]"
    python examples/fine_tune.py [--out bundle] [--quick]

It learns scikit-learn's handwritten digits. For a folder of photos, use `keras-janus finetune`.
"""

import argparse
from pathlib import Path

import keras
import keras_cv
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_janus as kj

TINY_CHECKPOINT = Path(__file__).resolve().parents[1] / "tests/data/checkpoints/dinov2"

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--out", type=Path, help="export a bundle to this folder")
parser.add_argument("--quick", action="store_true", help="a tiny random model, no download")
arguments = parser.parse_args()
preset, side, rate = (
    (TINY_CHECKPOINT, 32, 3e-3) if arguments.quick else ("facebook/dinov2-small", 56, 3e-5)
)

keras.utils.set_random_seed(0)
model = kj.ViT.from_preset(preset, labels=list("0123456789"), image_shape=(side, side, 3))
recipe, digits = model.preprocessing, load_digits()
pixels = np.stack([recipe.pixels((255 - ink * 255 / 16).astype("uint8")) for ink in digits.images])
held_out = np.arange(len(pixels)) % 5 == 0
augment = keras_cv.layers.RandAugment((0, 255), augmentations_per_image=1, magnitude=0.2)


def prepare(images, targets):
    images = augment(tf.cast(images, "float32"), training=True)
    return (images * recipe.scale - recipe.mean) / recipe.std, targets


train = tf.data.Dataset.from_tensor_slices((pixels[~held_out], digits.target[~held_out]))
train = train.shuffle(len(pixels)).batch(16).map(prepare).prefetch(1)

epochs, accumulate = 2, 2
updates = epochs * len(train) // accumulate  # A schedule counts updates, not batches.
schedule = keras.optimizers.schedules.CosineDecay(
    0.0, updates - updates // 10, warmup_target=rate, warmup_steps=updates // 10
)
model.compile(
    optimizer=kj.AccumAdam(schedule, grad_accum_steps=accumulate, global_clipnorm=1.0),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
)
model.fit(train, epochs=epochs, callbacks=[kj.FlushAccumulation()], shuffle=False, verbose=2)

guesses = model.predict(recipe.normalize(pixels[held_out]), verbose=0).argmax(axis=-1)
print(f"Held-out accuracy: {np.mean(guesses == digits.target[held_out]):.1%}")
if arguments.out:
    kj.export_bundle(model, arguments.out)
