"""A flat float32 copy of any Keras image classifier, which gives logits."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from keras_janus.models.copying import Copier
from keras_janus.models.tracing import named, to_numpy, trace

SQUASHING = ("softmax", "sigmoid", "log_softmax")
# At inference these leave a row of outputs as it is.
_PASSING = (layers.Flatten, layers.Reshape, layers.Dropout, layers.Identity)
_SMALLEST = 1e-30  # A probability that has underflowed still needs a finite logit.


def copy_as_logits(
    model: keras.Model, shape: tuple[int, ...], bgr: bool
) -> tuple[keras.Model, str]:
    """The copy for RGB images of `shape`, and the activation that it leaves out, or "linear".

    If `model` ends in a dense layer or a 1x1 convolution of one pixel, the copy ends in `Dense`.
    """
    pixels, flattener = keras.Input(shape, dtype="float32", name="pixels"), _Flattener()
    outputs = keras.tree.flatten(flattener.call(model, _reversed(pixels) if bgr else pixels))
    if len(outputs) != 1 or any(side != 1 for side in outputs[0].shape[1:-1]):
        raise ValueError(
            "A classifier must have one output, with one number for each class. "
            f"Received: outputs of {[x.shape for x in outputs]} in {model.name!r}"
        )
    x, activation = outputs[0], "linear"
    while True:
        layer, source = flattener.origins.get(id(x), (None, None))
        passed = None if source is None else _passed_activation(layer, source, x)
        if passed is None or "linear" not in (passed, activation):
            break
        x, activation = source, activation if passed == "linear" else passed

    if source is not None and _is_head(layer, source):
        own = _activation_of(layer) or ""
        if activation == "linear" and own in SQUASHING:
            activation, own = own, "linear"
        if own == "linear":
            return keras.Model(pixels, _dense_head(layer, source), name=model.name), activation
    copy = keras.Model(pixels, _flat(x), name=model.name)
    return (copy, activation) if activation != "linear" else _without_hidden_activation(copy)


class _Flattener:
    """Calls a float32 copy of each operation, and opens the models that are nested in others.

    The user's own functions become Keras's operations, since safe mode could not load their code.
    """

    def __init__(self) -> None:
        # For a tensor's id, what made it, and from which tensor if there was only one.
        self.origins: dict[int, tuple[Any, KerasTensor | None]] = {}
        self._copier = Copier(float32=True)
        self._outputs: list[Any] = []  # Kept, or their ids could be given out again.

    def call(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(operation, keras.Sequential):
            x = args[0]
            for layer in operation.layers:
                x = self.call(layer, x)
            return x
        if isinstance(operation, keras.Function):
            return operation._run_through_graph(args[0], lambda op: op, self.call)
        if _only_augments(operation):
            return args[0]
        if isinstance(operation, layers.Lambda):
            return self.call(_as_graph(operation.call, args[0], operation), args[0])
        copy = self._copier.copy(operation)
        copy.name = f"{operation.name}_{len(self._outputs)}"
        if isinstance(copy, keras.Layer):
            copy.trainable = True
        kwargs.pop("training", None)
        output = copy(*args, **kwargs)
        source = args[0] if args and isinstance(args[0], KerasTensor) else None
        self.origins |= {id(x): (copy, source) for x in keras.tree.flatten(output)}
        self._outputs.append(output)
        if _ends_in_own_function(operation):
            with contextlib.suppress(ValueError):  # Then it has to be registered for saving.
                activation = _as_graph(operation.activation, output, operation)
                copy.activation = keras.activations.linear
                return self.call(activation, output)
        return output


def _is_stock(operation: Any) -> bool:
    return getattr(layers, type(operation).__name__, None) is type(operation)


def _only_augments(operation: Any) -> bool:
    name = type(operation).__name__
    return _is_stock(operation) and name.startswith("Rand") and name != "RandomCrop"


def _ends_in_own_function(operation: Any) -> bool:
    if not _is_stock(operation) or isinstance(operation, layers.RNN):
        return False
    activation = getattr(operation, "activation", None)
    return bool(activation) and not activation.__module__.startswith("keras.")


def _as_graph(function: Callable[[Any], Any], x: Any, layer: keras.Layer) -> keras.Function:
    inputs = keras.tree.map_structure(lambda tensor: keras.Input(tensor.shape[1:]), x)
    try:
        return keras.Function(inputs, function(inputs))
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"A `Lambda` must compute with `keras.ops` or arithmetic. Received: {named(layer)}"
        ) from error


def _reversed(pixels: KerasTensor) -> KerasTensor:
    """Every runtime and GPU has a convolution, and few can reverse an axis."""
    layer = layers.Conv2D(3, 1, use_bias=False, trainable=False, dtype="float32", name="to_bgr")
    output = layer(pixels)
    layer.set_weights([np.eye(3, dtype=np.float32)[None, None, ::-1]])
    return output


def _activation_of(operation: Any) -> str | None:
    """The name of a layer's activation, or of the one that an operation is."""
    if hasattr(operation, "activation"):
        return getattr(operation.activation, "__name__", None)
    names = {"Softmax": "softmax", "Sigmoid": "sigmoid", "LogSoftmax": "log_softmax"}
    return names.get(type(operation).__name__)


def _passed_activation(operation: Any, source: KerasTensor, output: KerasTensor) -> str | None:
    """The last activation or "linear", if that is all that `operation` does to a row."""
    if source.shape[-1] != output.shape[-1] or not _is_row(source):
        return None
    if isinstance(operation, _PASSING):
        return "linear"
    name = None if getattr(operation, "weights", None) else _activation_of(operation)
    return name if name in ("linear", *SQUASHING) else None


def _is_row(x: KerasTensor) -> bool:
    return all(side == 1 for side in x.shape[1:-1])


def _is_head(layer: Any, source: KerasTensor) -> bool:
    pointwise = type(layer) is layers.Conv2D and layer.kernel_size == (1, 1) and layer.groups == 1
    return _is_row(source) and (pointwise or type(layer) is layers.Dense)


def _flat(x: KerasTensor) -> KerasTensor:
    return x if len(x.shape) == 2 else layers.Flatten(dtype="float32", name="row")(x)


def _dense_head(layer: keras.Layer, source: KerasTensor) -> KerasTensor:
    # With LoRA, `kernel` is the sum of the weights.
    kernel, bias = to_numpy(layer.kernel), [to_numpy(layer.bias)] if layer.use_bias else []
    head = layers.Dense(kernel.shape[-1], use_bias=bool(bias), dtype="float32", name="classifier")
    logits = head(_flat(source))
    head.set_weights([kernel.reshape(kernel.shape[-2:]), *bias])
    return logits


def _without_hidden_activation(model: keras.Model) -> tuple[keras.Model, str]:
    """Undoes a last activation that is inside a subclass's `call`, where it cannot be left out."""
    probe = np.random.default_rng(0).uniform(0, 1, (2, *model.input_shape[1:])).astype(np.float32)
    outputs, x = ops.convert_to_numpy(model(probe)), model.outputs[0]
    if outputs.shape[-1] > 1 and (outputs >= 0).all() and np.allclose(outputs.sum(-1), 1):
        activation, logits = "softmax", ops.log(ops.maximum(x, _SMALLEST))
    elif any(
        _activation_of(call.layer) == "sigmoid" and np.array_equal(call.output, outputs)
        for call in trace(model, probe)
    ):
        odds = ops.maximum(x, _SMALLEST) / ops.maximum(1 - x, _SMALLEST)
        activation, logits = "sigmoid", ops.log(odds)
    else:
        return model, "linear"
    return keras.Model(model.inputs[0], logits, name=model.name), activation
