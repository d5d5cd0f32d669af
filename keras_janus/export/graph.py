"""A few tensor operations, recorded and not run. Each file format has a writer that lowers them.

All values are float32. In a shape, -1 stands for a token count that is known only at run time.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Value:
    """The result of `op` on `inputs`."""

    op: str
    shape: Shape
    inputs: tuple["Value", ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)

    def __add__(self, other: Any) -> "Value":
        return binary("add", self, other)

    def __sub__(self, other: Any) -> "Value":
        return binary("sub", self, other)

    def __mul__(self, other: Any) -> "Value":
        return binary("mul", self, other)

    def __truediv__(self, other: Any) -> "Value":
        return binary("div", self, other)

    def apply(self, function: str) -> "Value":
        """An operation that keeps the shape, such as "log", "gelu" or "softmax" (last axis)."""
        return Value(function, self.shape, (self,))

    def reshape(self, *shape: int) -> "Value":
        if -1 in shape and -1 not in self.shape:
            rest = math.prod(self.shape) // -math.prod(shape)
            shape = tuple(rest if length == -1 else length for length in shape)
        return self if shape == self.shape else Value("reshape", shape, (self,))

    def transpose(self, *axes: int) -> "Value":
        return Value("transpose", tuple(self.shape[a] for a in axes), (self,), {"axes": axes})

    def reduce(self, function: str, *axes: int) -> "Value":
        """The "mean", "sum" or "max" over `axes`, which stay with length 1."""
        axes = tuple(axis % len(self.shape) for axis in axes)
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(self.shape))
        return Value(function, shape, (self,), {"axes": axes})

    def slice(self, start: int, stop: int | None = None, axis: int = 0) -> "Value":
        shape, axis = list(self.shape), axis % len(self.shape)
        stop = shape[axis] if stop is None else stop
        shape[axis] = -1 if stop == -1 else stop - start
        return Value("slice", tuple(shape), (self,), {"start": start, "axis": axis})


@dataclass(frozen=True)
class Function:
    """Named inputs, made by `argument`, and named outputs."""

    inputs: dict[str, Value]
    outputs: dict[str, Value]


def argument(*shape: int) -> Value:
    return Value("argument", shape)


def constant(values: Any) -> Value:
    array = np.asarray(values, np.float32)
    return Value("constant", array.shape, (), {"values": array})


def binary(function: str, left: Any, right: Any) -> Value:
    """An elementwise operation, with NumPy's broadcasting. An array becomes a constant."""
    pair = tuple(x if isinstance(x, Value) else constant(x) for x in (left, right))
    rank = max(len(x.shape) for x in pair)
    first, second = ((1,) * (rank - len(x.shape)) + x.shape for x in pair)
    shape = tuple(b if a == 1 else a for a, b in zip(first, second, strict=True))
    return Value(function, shape, pair)


def concatenate(values: Sequence[Value], axis: int = 0) -> Value:
    shape, lengths = list(values[0].shape), [value.shape[axis] for value in values]
    shape[axis] = -1 if -1 in lengths else sum(lengths)
    return Value("concatenate", tuple(shape), tuple(values), {"axis": axis % len(shape)})


def matmul(left: Value, right: Value, transposed: bool = False) -> Value:
    """The product of two computed values. With `transposed`, `right`'s rows are its columns."""
    shape = (*left.shape[:-1], right.shape[-2 if transposed else -1])
    return Value("matmul", shape, (left, right), {"transposed": transposed})


def dense(x: Value, kernel: np.ndarray, bias: np.ndarray, floor: float | None = None) -> Value:
    """`x @ kernel + bias` for rows `x`. This is the one operation whose weights are quantised.

    `floor` is the least value that `x` can hold, where that is known.
    """
    attributes = {"kernel": kernel, "bias": bias, "floor": floor}
    return Value("dense", (x.shape[0], len(bias)), (x,), attributes)


def convolution(x: Value, kernel: np.ndarray, bias: np.ndarray, stride: int) -> Value:
    """Keras's `Conv2D` with "same" padding, channels last."""
    shape = (x.shape[0], *(-(-side // stride) for side in x.shape[1:3]), len(bias))
    return Value("convolution", shape, (x,), {"kernel": kernel, "bias": bias, "stride": stride})


def layer_norm(x: Value, gamma: np.ndarray, epsilon: float) -> Value:
    """Over the last axis, without the shift."""
    return Value("layer_norm", x.shape, (x,), {"gamma": gamma, "epsilon": epsilon})


def in_order(outputs: Iterable[Value], known: Iterable[Value] = ()) -> list[Value]:
    """All that `outputs` depend on and that is not `known`, each after its inputs."""
    ordered: list[Value] = []
    seen, pending = set(known), [(value, False) for value in outputs][::-1]
    while pending:
        value, ready = pending.pop()
        if ready:
            ordered.append(value)
        elif value not in seen:
            seen.add(value)
            pending += [(value, True), *((x, False) for x in reversed(value.inputs))]
    return ordered


def int8_columns(kernel: np.ndarray, largest: int = 127) -> tuple[np.ndarray, np.ndarray]:
    """`kernel` as whole numbers up to `largest`, and the scale of each column."""
    scales = (np.abs(kernel).max(axis=0) / largest).clip(1e-12).astype(np.float32)
    return np.rint(kernel / scales).astype(np.int8), scales
