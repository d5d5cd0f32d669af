"""Tiny problems for the accumulation tests. The oracle is always stock Keras on the large batch."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_janus as kj

MICRO, STEPS = 4, 3
LARGE = MICRO * STEPS

BUILT_IN = [
    cls
    for cls in vars(keras.optimizers).values()
    if isinstance(cls, type)
    and issubclass(cls, keras.optimizers.Optimizer)
    and cls.__name__ not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
]

# Before 3.16 Keras overwrites weights by their average in a branch, which `tf.distribute` rejects.
OVERWRITE = {} if keras.__version__.startswith("3.15") else {"ema_overwrite_frequency": 2}

tensorflow_only = pytest.mark.skipif(
    keras.config.backend() != "tensorflow", reason="needs the TensorFlow back end"
)


def accumulating(base, steps=STEPS, **options):
    return kj.extend_with_gradient_accumulation(base)(grad_accum_steps=steps, **options)


def data(rows, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, 5)).astype("f"), rng.normal(size=(rows, 3)).astype("f")


class Regression:
    """A linear model with gradients worked out in NumPy, to drive an optimizer directly."""

    def __init__(self, optimizer, constraint=None, dtype="float32"):
        rng = np.random.default_rng(1)
        self.optimizer = optimizer
        self.kernel = keras.Variable(rng.normal(size=(5, 3)), dtype=dtype, name="kernel")
        self.bias = keras.Variable(rng.normal(size=3), dtype=dtype, name="bias")
        self.kernel.constraint = constraint
        self.weights = [self.kernel, self.bias]

    def gradients(self, x, y):
        error = (x @ self.kernel.numpy() + self.bias.numpy() - y) / len(x)
        return [keras.ops.convert_to_tensor(g) for g in (x.T @ error, error.sum(axis=0))]

    def train(self, x, y, batch_size):
        for start in range(0, len(x), batch_size):
            rows = slice(start, start + batch_size)
            self.optimizer.apply(self.gradients(x[rows], y[rows]), self.weights)
        return self


def network(optimizer, middle=(), **compile_options):
    """Return a compiled two-layer network that starts from the same weights on every call."""
    model = keras.Sequential(
        [
            keras.Input((5,)),
            keras.layers.Dense(4, "tanh", kernel_initializer="zeros", name="hidden"),
            *middle,
            keras.layers.Dense(3, kernel_initializer="zeros", name="head"),
        ]
    )
    rng = np.random.default_rng(1)  # Keras's seeded draws differ between back ends
    for name in ("hidden", "head"):
        kernel = model.get_layer(name).kernel
        kernel.assign(rng.uniform(-0.8, 0.8, kernel.shape))
    model.compile(optimizer, "mse", **compile_options)
    return model


def fit(model, x, y, batch_size, **options):
    model.fit(x, y, batch_size=batch_size, shuffle=False, verbose=0, **options)
    return model


def state(model):
    """Return the weights and the base optimizer's variables: everything but the window."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    slots = [v for v in optimizer.variables if not is_window(v)]
    return [variable.numpy() for variable in (*model.weights, *slots)]


def is_window(variable):
    return variable.name.startswith("window_") or variable.name.endswith("_gradient_sum")


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=False)


def assert_same_training(actual, expected, tolerance=1e-5):
    assert_close(state(actual), state(expected), tolerance)


def as_bytes(arrays):
    return [array.tobytes() for array in arrays]


def start_python(*arguments, **environment):
    """Start a fresh interpreter in the repository's root."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for(*processes):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=600)
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()
