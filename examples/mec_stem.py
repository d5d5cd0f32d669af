"""Train a small ViT whose patches pass through a stem of MEC convolutions.

    pip install scikit-learn
    python examples/mec_stem.py [--quick]

MEC saves nothing on a plain patch embedding, whose windows do not overlap. Those of a stem of 3x3
convolutions do. Expect over 90% held-out accuracy on handwritten digits within a minute, and the
same accuracy from the model's two halves after a split.
"""

import argparse

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_janus as kj

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--quick", action="store_true", help="two epochs")
epochs = 2 if parser.parse_args().quick else 15

keras.utils.set_random_seed(0)
model = kj.ViT(
    image_shape=(16, 16, 1),
    patch_size=4,
    stem_filters=(16, 32),  # Each is an MECConv2D of stride 2.
    num_layers=2,
    num_heads=4,
    hidden_dim=48,
    num_classes=10,
)

digits = load_digits()
images = model.preprocess(list((digits.images * 255 / 16).astype("uint8")))
x, x_held_out, y, y_held_out = train_test_split(
    images, digits.target, test_size=0.2, stratify=digits.target, random_state=0
)

rate = keras.optimizers.schedules.CosineDecay(2e-3, decay_steps=epochs * len(x) // 32)
model.compile(
    optimizer=kj.AccumAdam(rate, grad_accum_steps=2),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
)
model.fit(x, y, batch_size=16, epochs=epochs, callbacks=[kj.FlushAccumulation()], verbose=2)

edge, cloud = kj.split(model, point=1)
for name, logits in (("whole", model(x_held_out)), ("split", cloud(edge(x_held_out)))):
    predicted = keras.ops.convert_to_numpy(logits).argmax(axis=-1)
    print(f"Held-out accuracy, {name}: {np.mean(predicted == y_held_out):.1%}")
