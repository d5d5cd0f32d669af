"""Comparing a MECConv2D with a Conv2D of the same weights, on either back end."""

import keras
import numpy as np
import pytest

import keras_janus as kj

ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
needs_tensorflow = pytest.mark.skipif(not ON_TENSORFLOW, reason="needs the TensorFlow back end")


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = (
        keras.ops.convert_to_numpy(keras.ops.cast(t, "float32")) for t in (actual, expected)
    )
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def twins(shape, *args, options=None, **kwargs):
    """A built MECConv2D with `options`, and a Conv2D with the same random weights."""
    native = keras.layers.Conv2D(*args, **kwargs)
    mec = kj.MECConv2D(*args, **kwargs, **(options or {}))
    native.build(shape)
    mec.build(shape)
    native.set_weights([normal(w.shape, seed) for seed, w in enumerate(native.weights, 1)])
    mec.set_weights(native.get_weights())
    return mec, native


def output_and_gradients(layer, images, *, traced_shape=None, jit_compile=False):
    """The output, then the gradients of a random projection of it for the input and each weight.

    On TensorFlow the layer runs in a graph traced for `traced_shape`, or eagerly without one.
    """
    upstream = keras.ops.cast(normal(layer.compute_output_shape(images.shape)), layer.compute_dtype)
    if not ON_TENSORFLOW:
        import jax

        def call(images, weights):
            with keras.StatelessScope(list(zip(layer.trainable_weights, weights, strict=True))):
                return layer(images)

        def run_jax(images, weights):
            outputs, pull = jax.vjp(call, images, weights)
            return [outputs, *keras.tree.flatten(pull(upstream))]

        return jax.jit(run_jax)(images, [w.value for w in layer.trainable_weights])

    import tensorflow as tf

    def run(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = layer(images)
        return [outputs, *tape.gradient(outputs, [images, *layer.trainable_weights], upstream)]

    if traced_shape is not None:
        signature = [tf.TensorSpec(traced_shape)]
        run = tf.function(run, input_signature=signature, jit_compile=jit_compile, autograph=False)
    return run(tf.constant(images))


def assert_same_function(mec, native, images, tolerance=1e-4, **how):
    # TensorFlow's CPU convolution differentiates groups and channels_first only under XLA.
    compiled = native.groups > 1 or native.data_format == "channels_first"
    native_how = {"traced_shape": images.shape, "jit_compile": True} if compiled else {}
    expected = output_and_gradients(native, images, **native_how)
    for ours, theirs in zip(output_and_gradients(mec, images, **how), expected, strict=True):
        assert_close(ours, theirs, tolerance)
