"""The one way to copy a Keras model, and the check of a copy against that model.

A layer is copied attribute by attribute. Its config would lose what `adapt` found, lambdas, and
whatever its author left out of `get_config`, and many subclasses have none.
"""

import contextlib
import re
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from keras_janus.core.checks import plain
from keras_janus.mec.layer import MECConv2D
from keras_janus.models.tracing import all_layers, relative_error, to_numpy

# The relative error that a copy may have: in float32, and where the model rounds as it computes.
TOLERANCE, ROUNDED_TOLERANCE = 3e-3, 0.1
_OTHER_FLOAT = re.compile(r"(mixed_)?b?float(16|64)")
# What `compile` and `fit` leave on a model.
_TRAINING_STATE = re.compile(
    r"_compile.*|compiled|optimizer|loss|_loss_tracker|history|(train|test|predict)_function"
)
_OPEN_SIDES = (64, 256)  # To try for a model that takes any size.
_ROWS_AT_ONCE = 1024


def convert_to_mec(
    model: keras.Model,
    *,
    algorithm: str = "auto",
    threshold: int = 100,
    max_workspace_bytes: int | None = None,
) -> keras.Model:
    """Returns a copy of `model`, weights included, with a `MECConv2D` for every `Conv2D`.

    Layers inside nested models, wrappers and custom layers are converted too; subclasses of
    `Conv2D` are not. The copy is checked against `model`. A compiled model's copy is compiled
    alike, with a fresh optimizer.

    Args:
        model: A built Keras model. It is left as it is.
        algorithm: As for `MECConv2D`.
        threshold: As for `MECConv2D`.
        max_workspace_bytes: As for `MECConv2D`; the limit of each layer.

    Example:

    >>> model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(4, 3)])
    >>> [type(layer).__name__ for layer in convert_to_mec(model).layers]
    ['MECConv2D']
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a `keras.Model`. Received: model={model!r}")
    if not model.built:
        raise ValueError(
            "`model` must be built, so that its layers and weights exist: call it once first. "
            f"Received: model={model!r}"
        )
    options = plain({"threshold": threshold, "max_workspace_bytes": max_workspace_bytes})
    MECConv2D(1, 1, algorithm=algorithm, **options)  # Checks them, even with no convolution.

    probes = _probes(model)  # First, since a call builds what `build` has left out.
    copy = Copier().copy(model)
    for layer in all_layers(copy):
        if type(layer) is layers.Conv2D:
            layer.__class__ = MECConv2D  # It adds no state but its options.
            vars(layer).update(options, algorithm=algorithm)
            if shape := (layer.get_build_config() or {}).get("input_shape"):
                layer.check_input_shape(shape)
    check_copy(model, probes, lambda x: copy(x, training=False))
    if model.compiled:
        _compile_alike(copy, model)
    return copy


def in_float32(model: keras.Model) -> keras.Model:
    """Returns `model` if it computes in float32, and otherwise a copy that does."""
    return Copier(float32=True).copy(model) if is_rounded(model) else model


def is_rounded(model: keras.Model) -> bool:
    """Whether any of its layers, however nested, is quantised or computes in another float."""
    return any(
        layer.quantization_mode or _OTHER_FLOAT.search(layer.dtype_policy.name)
        for layer in all_layers(model)
    )


def input_shapes(model: keras.Model) -> list[tuple[Any, ...]]:
    """A subclass has no inputs, but remembers the shape that it was built for, if it was one."""
    if inputs := getattr(model, "inputs", None):
        return [tuple(x.shape) for x in inputs]
    shape: Any = (model.get_build_config() or {}).get("input_shape")
    is_one = isinstance(shape, list | tuple) and all(isinstance(n, int | None) for n in shape)
    return [tuple(shape)] if is_one else []


def as_input(model: keras.Model, *tensors: Any) -> Any:
    """The tensors as `model` takes them: alone, in a list or in a dict."""
    if isinstance(model, keras.Function):
        return keras.tree.pack_sequence_as(model.input, tensors)
    return tensors[0]


def check_copy(
    model: keras.Model,
    probes: Sequence[Any],
    run_copy: Callable[[Any], Any],
    tolerance: float | None = None,
) -> None:
    """Raises unless a copy gives `model`'s outputs for one of the `probes`, if there are any.

    A deep network may blow up rounding on an input that is foreign to it. A fault spoils them all.
    """
    tolerance = tolerance or (ROUNDED_TOLERANCE if is_rounded(model) else TOLERANCE)
    errors = []
    for probe in probes:
        wanted = model(probe, training=False)
        errors.append(_error(run_copy(probe), wanted))
        # A model that samples as it predicts differs as much from itself.
        if errors[-1] <= tolerance or _error(model(probe, training=False), wanted) > tolerance:
            return
    if errors:
        raise ValueError(
            f"A copy of {model.name!r} must agree with it within {tolerance}. Keep each layer's "
            f"state in its weights and its `get_config`. Received: relative_error={min(errors):.3g}"
        )


class Copier:
    """Copies models, layers and what they hold. What is shared stays shared between its copies.

    With `float32`, the copies compute in it, and a quantised `Dense` becomes a plain one.
    """

    def __init__(self, float32: bool = False) -> None:
        self._float32 = float32
        self._copies: dict[int, tuple[Any, Any]] = {}  # With the original, which keeps its id.

    def copy(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._remember(value, self._copy(value))
        return self._copies[id(value)][1]

    def _remember(self, value: Any, copy: Any) -> Any:
        self._copies[id(value)] = value, copy
        return copy

    def _copy(self, value: Any) -> Any:
        if isinstance(value, keras.Layer):
            dequantise = self._float32 and type(value) is layers.Dense and value.quantization_mode
            return _dequantised(value) if dequantise else self._layer(value)
        if isinstance(value, keras.Variable):
            return self._variable(value)
        if isinstance(value, keras.Operation):
            config = value.get_config()
            if isinstance(config.get("dtype"), str):
                config["dtype"] = self._dtype(config["dtype"])
            return type(value).from_config(config)
        if isinstance(value, keras.Metric | keras.Optimizer):
            return _fresh(value)
        if isinstance(value, keras.random.SeedGenerator):
            copy = object.__new__(type(value))
            vars(copy).update(vars(value), state=self.copy(value.state))
            return copy
        return self._holder(value)

    def _holder(self, value: Any) -> Any:
        """A container or a function that refers to the copies. Anything else is shared."""
        if isinstance(value, dict):
            return {key: self.copy(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.copy(item) for item in value]
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self.copy, value))
        if isinstance(value, types.MethodType) and isinstance(value.__self__, keras.Layer):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        cells = (value.__closure__ or ()) if isinstance(value, types.FunctionType) else ()
        if not any(map(_holds_weights, cells)):
            return value
        closure = tuple(
            types.CellType(self.copy(x.cell_contents)) if _holds_weights(x) else x for x in cells
        )
        code = value.__code__, value.__globals__, value.__name__, value.__defaults__
        return types.FunctionType(*code, closure)

    def _layer(self, layer: keras.Layer) -> keras.Layer:
        if self._float32 and isinstance(layer, layers.EinsumDense) and layer.quantization_mode:
            raise ValueError(
                "LiteRT cannot run attention that Keras has quantised: give the model from before "
                f"`quantize`, and export that as int8. Received: {layer.path}"
            )
        # Remembered before it is filled, since what it holds may refer back to it.
        copy = self._remember(layer, keras.Layer.__new__(type(layer)))
        is_graph = self._start(copy, layer)
        policy, narrow = layer.dtype_policy, layer.dtype_policy.name
        if (wide := self._dtype(narrow)) != narrow:
            policy = keras.dtype_policies.get(wide)
        copy._dtype_policy = policy
        for name, value in vars(layer).items():
            # Keras's own containers and closures stay those of the new layer.
            is_setting = isinstance(vars(copy).get(name), bool | int | str | None)
            if is_graph and vars(copy).get(name) is not None:
                is_setting = name == "_trainable"
            is_training = isinstance(layer, keras.Model) and _TRAINING_STATE.fullmatch(name)
            if is_setting and not is_training:
                setattr(copy, name, self.copy(value))
        if wide != narrow and isinstance(copy, layers.Normalization):
            copy.finalize_state()  # It keeps its statistics in the type that it computes in.
        return copy

    def _start(self, copy: keras.Layer, layer: keras.Layer) -> bool:
        """Runs Keras's part of the constructor. Gives whether `layer` is a graph of layers."""
        if isinstance(layer, keras.Sequential):
            first = [self._input(x) for x in getattr(layer, "inputs", ())]
            keras.Sequential.__init__(copy, first + self.copy(layer.layers), name=layer.name)
            return bool(first)
        if isinstance(layer, keras.Function):
            inputs = keras.tree.map_structure(self._input, layer.input)
            # Keras has no public way to walk a graph from tensors that are not its inputs.
            outputs = layer._run_through_graph(inputs, self.copy)
            functional: Any = next(x for x in type(layer).__mro__ if keras.Function in x.__bases__)
            functional.__init__(copy, inputs, outputs, name=layer.name)
            return True
        base = keras.Model if isinstance(layer, keras.Model) else keras.Layer
        base.__init__(copy, name=layer.name)
        # In the order of their making, which is that of `weights`.
        for kind in ("trainable_variables", "non_trainable_variables", "layers"):
            for item in getattr(layer, f"_{kind}"):
                copy._tracker.add_to_store(kind, self.copy(item))
        return False

    def _variable(self, variable: keras.Variable) -> keras.Variable:
        copy = keras.Variable(
            ops.convert_to_numpy(variable),
            dtype=self._dtype(variable.dtype),
            trainable=variable.trainable,
            autocast=variable._autocast,
            aggregation=variable.aggregation,
            name=variable.name,
        )
        copy._path, copy.overwrite_with_gradient = variable.path, variable.overwrite_with_gradient
        copy.regularizer, copy.constraint = variable.regularizer, variable.constraint
        return copy

    def _input(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.Input(batch_shape=x.shape, dtype=self._dtype(x.dtype), name=x.name)

    def _dtype(self, name: str) -> str:
        return _OTHER_FLOAT.sub("float32", name) if self._float32 else name


def _holds_weights(cell: types.CellType) -> bool:
    return cell != types.CellType() and isinstance(cell.cell_contents, keras.Layer | keras.Variable)


def _dequantised(layer: layers.Dense) -> layers.Dense:
    """However Keras stores a kernel, each of its rows is the response to one input."""
    linear = Copier().copy(layer)
    linear.activation, linear.bias = None, None
    width = layer.input_spec.axes[-1]
    rows = [
        to_numpy(linear(np.eye(min(_ROWS_AT_ONCE, width - first), width, first, np.float32)))
        for first in range(0, width, _ROWS_AT_ONCE)
    ]
    copy = layers.Dense(
        layer.units, layer.activation, layer.use_bias, dtype="float32", name=layer.name
    )
    copy.build((None, width))
    copy.set_weights([np.concatenate(rows), *([to_numpy(layer.bias)] if layer.use_bias else [])])
    return copy


def _probes(model: keras.Model) -> list[Any]:
    """Seeded inputs up to 1 and up to 255, or none if `model` does not tell enough of its own."""
    rng, shapes, probes = np.random.default_rng(0), input_shapes(model), []
    for highest in (1, 255) if shapes else ():
        for side in _OPEN_SIDES:
            sizes = ((batch or 1, *(n or side for n in rest)) for batch, *rest in shapes)
            probe = as_input(model, *(highest * rng.random(size, np.float32) for size in sizes))
            with contextlib.suppress(Exception):  # The model's own code may refuse it in any way.
                model(probe, training=False)
                probes.append(probe)
                break
    return probes


def _error(got: Any, wanted: Any) -> float:
    """That of the worst output, where the model's own values are finite."""
    errors = []
    for pair in zip(keras.tree.flatten(got), keras.tree.flatten(wanted), strict=True):
        ours, theirs = (to_numpy(x).ravel() for x in pair)
        finite = np.isfinite(theirs)
        errors.append(relative_error(ours[finite], theirs[finite]))
    return max(errors)


def _compile_alike(copy: keras.Model, model: keras.Model) -> None:
    """With the very losses and functions of `model`, which a config could not name."""
    try:
        copy.compile(**Copier().copy(model._compile_config.config))
    except (TypeError, NotImplementedError) as error:  # Such as a `compile` of its own.
        warnings.warn(f"Compile the copy of {model.name!r} yourself: {error}", stacklevel=3)


def _fresh(value: keras.Metric | keras.Optimizer) -> Any:
    """One with the same settings and no state. A learning rate schedule needs no config."""
    rate = getattr(value, "_learning_rate", None)
    if not callable(rate):
        return type(value).from_config(value.get_config())
    constant = object.__new__(type(value))
    vars(constant).update(vars(value), _learning_rate=1.0)
    return type(value).from_config(constant.get_config() | {"learning_rate": rate})
