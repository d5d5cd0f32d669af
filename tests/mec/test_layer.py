"""MECConv2D as a Keras layer: arguments, errors, saving and export."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_janus as kj
from tests.mec.oracle import assert_close, needs_tensorflow, normal, twins

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize(
    "arguments",
    [
        {"filters": 0},
        {"kernel_size": (3, 0)},
        {"strides": (1, 1, 1)},
        {"strides": 2, "dilation_rate": 2},
        {"padding": "causal"},
        {"data_format": "nhwc"},
        {"groups": 3},
        {"groups": 4},
        {"kernel_size": 9},
    ],
    ids=str,
)
def test_invalid_conv2d_arguments_fail_as_in_conv2d(arguments):
    errors = []
    for layer_class in (keras.layers.Conv2D, kj.MECConv2D):
        with pytest.raises(ValueError, match=r"Received|must") as error:
            layer_class(**{"filters": 4, "kernel_size": 3, **arguments}).build((1, 6, 6, 6))
        errors.append(str(error.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("algorithm", "im2col"),
        ("threshold", -1),
        ("threshold", 1.5),
        ("max_workspace_bytes", 0),
        ("max_workspace_bytes", True),
        ("max_workspace_bytes", "4MB"),
    ],
)
def test_invalid_options_are_refused(name, value):
    with pytest.raises(ValueError, match=f"Received: {name}={value!r}"):
        kj.MECConv2D(4, 3, **{name: value})


def test_numpy_scalars_are_numbers():
    def config(n):
        options = {"threshold": n(9), "max_workspace_bytes": n(8000), "groups": n(2), "name": "a"}
        return kj.MECConv2D(n(4), n(3), strides=(n(2), n(1)), **options).get_config()

    assert json.dumps(config(np.int64)) == json.dumps(config(int))


@pytest.mark.parametrize("options", [{"algorithm": "paper"}, {"max_workspace_bytes": 1 << 20}])
def test_only_the_default_takes_unknown_sizes(options):
    with pytest.raises(ValueError, match=r"Received: \(height, width\)=\(8, None\)"):
        kj.MECConv2D(4, 3, **options)(keras.Input((8, None, 3)))


def test_the_error_for_too_small_a_limit_names_one_that_works():
    with pytest.raises(ValueError, match="must cover the leanest tile") as error:
        kj.MECConv2D(4, 3, max_workspace_bytes=100).build((1, 5, 5, 3))
    needed = int(str(error.value).split(": ")[1].split()[0])
    images = normal((1, 5, 5, 3))
    mec, native = twins(images.shape, 4, 3, options={"max_workspace_bytes": needed})
    assert_close(mec(images), native(images))


def test_a_later_input_smaller_than_the_kernel_is_refused():
    mec, _ = twins((1, 8, 8, 3), 4, 5)
    with pytest.raises(ValueError, match="Received: width=4"):
        mec(normal((1, 8, 4, 3)))


def test_a_subclass_may_override_convolution_op():
    class Negated(kj.MECConv2D):
        def convolution_op(self, inputs, kernel):
            return super().convolution_op(inputs, keras.ops.negative(kernel))

    images = normal((1, 6, 6, 3))
    _, native = twins(images.shape, 4, 3)
    negated = Negated(4, 3)
    negated.build(images.shape)
    negated.set_weights(native.get_weights())
    assert_close(negated(images), native(-images))


def test_saving_keeps_the_options_and_the_function(tmp_path):
    options = {"algorithm": "paper", "threshold": 3, "max_workspace_bytes": 8000}
    images = normal((2, 9, 9, 4))
    mec, native = twins(images.shape, 6, (3, 2), groups=2, activation="relu", options=options)
    keras.Sequential([keras.Input((9, 9, 4)), mec]).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert model.layers[0].get_config().items() >= options.items()
    assert_close(model(images), native(images))


def test_a_file_of_format_version_1_loads():
    model = keras.saving.load_model(FIXTURES / "format_v1.keras")
    layer = model.layers[0]
    assert (layer.algorithm, layer.threshold, layer.max_workspace_bytes) == ("paper", 50, 65536)
    # The file holds this kernel and bias.
    native = keras.layers.Conv2D(2, 3, strides=2, padding="same")
    native.build((None, 6, 6, 3))
    native.set_weights([np.arange(54).reshape(3, 3, 3, 2) / 54, np.array([1.0, -1.0])])
    images = normal((2, 6, 6, 3))
    assert_close(model(images), native(images))


@needs_tensorflow
@pytest.mark.parametrize(
    ("traced_shape", "arguments", "options"),
    [
        ((None, 64, 64, 8), {"strides": 2}, {}),
        ((None, 64, 64, 8), {"groups": 2, "dilation_rate": 2}, {}),
        ((None, None, None, 8), {"strides": 2}, {}),
        ((8, 64, 64, 8), {}, {}),
        ((None, 8, 8, 8), {}, {"algorithm": "solution_a"}),
        ((None, 8, 8, 8), {}, {"algorithm": "solution_b"}),
        ((None, 16, 16, 8), {}, {"max_workspace_bytes": 40_000}),
    ],
    ids=str,
)
def test_tflite_runs_it_with_builtin_ops_and_no_convolution(traced_shape, arguments, options):
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    mec, native = twins(traced_shape, 6, 3, padding="same", **arguments, options=options)
    model = keras.Sequential([keras.Input(batch_shape=traced_shape), mec])
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    interpreter = Interpreter(model_content=converter.convert())
    operations = {operation["op_name"] for operation in interpreter._get_ops_details()}
    assert not any("CONV" in name for name in operations)

    for size in (3, 1):
        shape = [size if traced_shape[0] is None else traced_shape[0]]
        shape += [side or 10 + size for side in traced_shape[1:]]
        images = normal(shape)
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], images)
        interpreter.invoke()
        outputs = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        assert_close(outputs, native(images))
