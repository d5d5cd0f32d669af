"""Train a small ViT on micro-batches of 8, and check it against true batches of 32.

    python examples/gradient_accumulation.py [--quick]

The task, made up on the spot, is to tell which colour an image leans to. Expect both runs to
print the same loss, and their weights to differ only by rounding.
"""

import argparse

import keras
import numpy as np

import keras_janus as kj

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--quick", action="store_true", help="one block and one epoch")
quick = parser.parse_args().quick

rng = np.random.default_rng(0)
labels = rng.integers(3, size=208)  # 6.5 large batches: each epoch's half window is flushed
images = (rng.normal(size=(208, 16, 16, 3)) + np.eye(3)[labels, None, None]).astype("float32")


def train(optimizer, batch_size, callbacks):
    keras.utils.set_random_seed(0)
    model = kj.ViT(
        image_shape=(16, 16, 3),
        patch_size=4,
        num_layers=1 if quick else 3,
        num_heads=2,
        hidden_dim=32,
        mlp_dim=64,
        num_classes=3,
    )
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    epochs = 1 if quick else 4
    model.fit(images, labels, batch_size, epochs, shuffle=False, verbose=0, callbacks=callbacks)
    loss = model.evaluate(images, labels, verbose=0)
    print(f"batches of {batch_size:2}: {optimizer.iterations.numpy()} updates, loss {loss:.5f}")
    return model.get_weights()


AccumSGD = kj.extend_with_gradient_accumulation(keras.optimizers.SGD)
small = train(AccumSGD(0.02, momentum=0.9, grad_accum_steps=4), 8, [kj.FlushAccumulation()])
large = train(keras.optimizers.SGD(0.02, momentum=0.9), 32, [])

difference = max(np.abs(a - b).max() for a, b in zip(small, large, strict=True))
print(f"largest difference between the weights: {difference:.1e}")
