"""MECConv2D computes the function and the gradients of Conv2D."""

import os

import keras
import numpy as np
import pytest

import keras_janus as kj
from keras_janus.mec import joining, lowering, passes
from keras_janus.mec.tiling import Axis, Convolution, Tile
from tests.mec.oracle import (
    ON_TENSORFLOW,
    assert_close,
    assert_same_function,
    needs_tensorflow,
    normal,
    output_and_gradients,
    twins,
)

ALGORITHMS = ["auto", "solution_a", "solution_b"]
SEEDS = range(int(os.environ.get("MEC_TEST_SEEDS", "30" if ON_TENSORFLOW else "12")))


def random_case(seed):
    rng = np.random.default_rng(seed)

    def draw(low, high):
        return int(rng.integers(low, high + 1))

    groups = draw(2, 3) if rng.random() < 0.25 else 1
    step = "dilation_rate" if rng.random() < 0.3 else "strides"
    arguments = {
        "filters": groups * draw(1, 8),
        "kernel_size": (draw(1, 4), draw(1, 4)),
        step: (draw(1, 3), draw(1, 3)),
        "padding": ["valid", "same"][draw(0, 1)],
        "data_format": "channels_first" if rng.random() < 0.2 else "channels_last",
        "groups": groups,
        "use_bias": rng.random() < 0.7,
        "activation": [None, "softsign"][draw(0, 1)],
    }
    rates = arguments.get("dilation_rate", (1, 1))
    spans = [(k - 1) * d + 1 for k, d in zip(arguments["kernel_size"], rates, strict=True)]
    sizes = [draw(0, 8) + (span if arguments["padding"] == "valid" else 1) for span in spans]
    channels = groups * draw(1, 3)
    if arguments["data_format"] == "channels_first":
        return arguments, (draw(1, 4), channels, *sizes), (None, channels, None, None)
    return arguments, (draw(1, 4), *sizes, channels), (None, None, None, channels)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_layers_match_conv2d(seed):
    arguments, shape, unknown_sizes = random_case(seed)
    unknown_batch = (None, *shape[1:])
    options, traced_shape = [
        ({}, None),
        ({}, unknown_sizes),
        ({"algorithm": "solution_a"}, unknown_batch),
        ({"algorithm": "solution_b"}, shape),
        ({"max_workspace_bytes": 24_000}, shape),
        ({"max_workspace_bytes": 24_000}, unknown_batch),
    ][seed % 6]
    mec, native = twins(shape, **arguments, options=options)
    assert_same_function(mec, native, normal(shape, seed), traced_shape=traced_shape)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_every_kind_of_tile_matches_conv2d(seed, monkeypatch):
    def forced_tile(conv):
        rows, columns = conv.height.outputs, conv.width.outputs
        return [
            Tile(1, 1, 1, looped=True),
            Tile(1, min(2, rows), columns, looped=True),
            Tile(min(2, conv.batch), rows, columns, looped=True),
            Tile(conv.batch, 3, columns),
            Tile(1, 1, min(3, columns), looped=True),
        ][seed % 5]

    monkeypatch.setattr(passes, "choose_tile", forced_tile)
    monkeypatch.setattr(joining, "choose_tile", forced_tile)
    arguments, shape, _ = random_case(1000 + seed)
    mec, native = twins(shape, **arguments, options={"algorithm": ALGORITHMS[seed % 3]})
    assert_same_function(mec, native, normal(shape, seed), traced_shape=shape)


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=needs_tensorflow)])
@pytest.mark.parametrize("traced_batch", [23, pytest.param(None, marks=needs_tensorflow)])
def test_an_input_large_enough_for_the_default_tiles(traced_batch, jit_compile):
    shape = (23, 61, 64, 32)
    mec, native = twins(shape, 16, (3, 5), strides=(2, 1), padding="same")
    how = {"traced_shape": (traced_batch, *shape[1:]), "jit_compile": jit_compile}
    assert_same_function(mec, native, normal(shape), **how)


def test_the_papers_example_lowers_to_105_numbers():
    # A 5x5 image padded to 7x7, and a 3x3 kernel. Distinct values make every position count.
    image = np.pad(np.arange(1, 26, dtype="float32").reshape(5, 5), 1)
    axis = Axis(size=7, outputs=5, before=0, taps=3, stride=1, dilation=1)
    conv = Convolution(1, axis, axis, 1, 1, 1, 4, "solution_a", None)
    lowered = lowering.lower(image[None, :, :, None], conv, Tile(1, 5, 5))
    lowered = keras.ops.convert_to_numpy(lowered)
    assert lowered.size == 105
    np.testing.assert_array_equal(lowered[0], [image[:, w : w + 3].ravel() for w in range(5)])


@pytest.mark.parametrize(("threshold", "expected"), [(5, "_solution_a"), (4, "_solution_b")])
def test_the_threshold_picks_the_solution(threshold, expected, monkeypatch):
    images = normal((2, 9, 7, 2))
    mec, native = twins(images.shape, 3, 3, options={"algorithm": "paper", "threshold": threshold})
    solution, calls = getattr(lowering, expected), []
    monkeypatch.setattr(lowering, expected, lambda *a: calls.append(a) or solution(*a))
    assert_close(mec(images), native(images))
    assert len(calls) == 1


@pytest.mark.parametrize("options", [{}, {"max_workspace_bytes": 3000}])
@pytest.mark.parametrize(
    ("policy", "tolerance"), [("mixed_float16", 4e-3), ("mixed_bfloat16", 3e-2)]
)
def test_mixed_precision_stays_near_float32(policy, tolerance, options):
    images = normal((2, 10, 10, 4))
    _, native = twins(images.shape, 6, 3, padding="same")
    mec, _ = twins(images.shape, 6, 3, padding="same", dtype=policy, options=options)
    assert keras.backend.standardize_dtype(mec(images).dtype) == policy.removeprefix("mixed_")
    assert mec.kernel.dtype == "float32"
    assert_same_function(mec, native, images, tolerance, traced_shape=images.shape)


def test_training_with_regularizers_and_constraints_matches_conv2d():
    images, targets = normal((10, 8, 8, 3)), normal((10, 4, 4, 4), 1)
    layers = twins(
        images.shape,
        4,
        3,
        2,
        "same",
        kernel_regularizer=keras.regularizers.L2(0.1),
        bias_regularizer=keras.regularizers.L1(0.1),
        activity_regularizer=keras.regularizers.L2(0.001),
        kernel_constraint=keras.constraints.MaxNorm(1.5),
        bias_constraint=keras.constraints.NonNeg(),
    )
    for layer in layers:
        model = keras.Sequential([keras.Input((8, 8, 3)), layer])
        model.compile("sgd", "mse", jit_compile=True)
        model.fit(images, targets, batch_size=4, shuffle=False, verbose=0)
    for ours, theirs in zip(*(layer.get_weights() for layer in layers), strict=True):
        assert_close(ours, theirs)


def test_lora_trains_as_in_conv2d():
    images = normal((2, 6, 6, 3))
    assert_same_function(*twins(images.shape, 4, 3, lora_rank=2), images)


@needs_tensorflow
@pytest.mark.parametrize("options", [{}, {"max_workspace_bytes": 2000}])
def test_a_gradient_penalty_differentiates_twice(options):
    import tensorflow as tf

    images = tf.constant(normal((2, 7, 7, 3)))

    def penalty_gradient(layer):
        with tf.GradientTape() as outer:
            slope = output_and_gradients(layer, images)[1]
            penalty = tf.reduce_sum(slope**2)
        return outer.gradient(penalty, layer.kernel)

    mec, native = twins(images.shape, 4, 3, strides=2, activation="softsign", options=options)
    assert_close(penalty_gradient(mec), penalty_gradient(native))


def test_an_infinite_pixel_reaches_only_the_windows_that_hold_it():
    images = normal((1, 9, 9, 2))
    images[0, 3, 3, 0] = np.inf
    outputs = keras.ops.convert_to_numpy(kj.MECConv2D(3, 3, strides=2)(images))
    assert np.argwhere(~np.isfinite(outputs).all(axis=-1)).tolist() == [[0, 1, 1]]


@pytest.mark.parametrize("options", [{}, {"algorithm": "paper"}, {"max_workspace_bytes": 4000}])
def test_an_empty_batch_gives_an_empty_output(options):
    assert tuple(kj.MECConv2D(4, 3, **options)(normal((0, 8, 8, 3))).shape) == (0, 6, 6, 4)
