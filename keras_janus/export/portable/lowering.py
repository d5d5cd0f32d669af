"""Rewriting recorded operations into the forms that mobile GPUs and NPUs take."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_janus.export.graph import Function, Shape, Value, binary, constant, in_order, matmul
from keras_janus.export.litert_writer import serialize

RANK = 4


def lowered(function: Function) -> Function:
    """The same function, safe in float16, with a batch axis of 1 first on every value."""
    outputs = function.outputs
    for rule in (_safe_norm, _folded, _one_way_broadcast, _constant_product, _plain_product):
        outputs = _rewritten(outputs, rule)
    lifted: dict[Value, Value] = {x: x for x in function.inputs.values()}
    for value in in_order(outputs.values(), lifted):
        lifted[value] = _lifted(value, tuple(lifted[x] for x in value.inputs))
    return Function(function.inputs, {k: _reshaped(lifted[x], x.shape) for k, x in outputs.items()})


def unit_rows(x: Value) -> Value:
    """Each row at length 1."""
    return _over_root(x, "sum", 1e-12)


def repeated(column: Value, times: int) -> Value:
    """A column, `times` over. GPUs broadcast only an operation's second operand."""
    return matmul(column, constant(np.ones((1, times))))


def _rewritten(outputs: dict[str, Value], rule: Callable[[Value], Value]) -> dict[str, Value]:
    new: dict[Value, Value] = {}
    for value in in_order(outputs.values()):
        inputs = tuple(new[x] for x in value.inputs)
        new[value] = rule(replace(value, inputs=inputs)) if inputs else value
    return {name: new[value] for name, value in outputs.items()}


def _safe_norm(value: Value) -> Value:
    if value.op != "layer_norm":
        return value
    (x,), given = value.inputs, value.attributes
    return _over_root(x - x.reduce("mean", -1), "mean", given["epsilon"]) * given["gamma"]


def _over_root(x: Value, reduction: str, epsilon: float) -> Value:
    """`x / sqrt(reduction(x * x) + epsilon)`, by rows.

    A trained ViT has activations in the thousands, and float16 holds no square above 256 x 256.
    So each row is first scaled to a peak of about 4, which cancels out.
    """
    root = math.sqrt(epsilon)
    gain = binary("div", [4], x.apply("abs").reduce("max", -1) + max(root, 2**-10))
    scaled, floor = x * gain, gain * root
    return scaled * ((scaled * scaled).reduce(reduction, -1) + floor * floor).apply("rsqrt")


def _folded(value: Value) -> Value:
    """GPUs refuse an operation on constants alone, so LiteRT computes it now."""
    if any(x.op != "constant" for x in value.inputs):
        return value
    interpreter = Interpreter(
        model_content=serialize({"fold": Function({}, {"value": value})}, None),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    interpreter.invoke()
    return constant(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))


def _one_way_broadcast(value: Value) -> Value:
    if value.op not in ("add", "sub", "mul", "div"):
        return value
    left, right = value.inputs
    if left.shape[-1] == value.shape[-1]:
        return value
    return replace(value, inputs=(repeated(left, value.shape[-1]), right))


def _constant_product(value: Value) -> Value:
    """A product with a constant matrix is a dense layer, which every accelerator has."""
    if value.op != "matmul" or value.inputs[1].op != "constant":
        return value
    x, right = value.inputs
    matrix = right.attributes["values"].reshape(right.shape[-2:])
    kernel = matrix.T if value.attributes["transposed"] else matrix
    given = {"kernel": kernel, "bias": np.zeros(kernel.shape[1], np.float32), "exact": True}
    return Value("dense", value.shape, (x,), given)


def _plain_product(value: Value) -> Value:
    """LiteRT's GPU code aborts on an operator that reads one tensor twice."""
    if value.op == "mul" and value.inputs[0] is value.inputs[1]:
        return value.inputs[0].apply("square")
    if value.op != "matmul" or not value.attributes["transposed"]:
        return value
    left, right = value.inputs
    axes = range(len(right.shape))
    if right.op == "transpose":
        (right,), axes = right.inputs, right.attributes["axes"]
    return matmul(left, right.transpose(*axes[:-2], axes[-1], axes[-2]))


def _lifted(value: Value, inputs: tuple[Value, ...]) -> Value:
    """GPUs read any tensor's first axis as the batch, and a matrix would make each token one."""
    shape, given, added = _padded(value.shape), dict(value.attributes), RANK - len(value.shape)
    if value.op == "constant":
        return value if len(value.shape) < 2 else constant(given["values"].reshape(shape))
    if value.op == "reshape":
        return _reshaped(inputs[0], shape)
    if value.op == "transpose" and shape[0] > 1:
        # The embedding's swap of the middle axes, as two swaps under a batch of 1.
        assert given["axes"] == (0, 2, 1, 3)
        a, c, b, d = shape
        x = _reshaped(inputs[0], (1, a * b, c, d)).transpose(0, 2, 1, 3)
        return x.reshape(1, c, a, b * d).transpose(0, 2, 1, 3).reshape(*shape)
    if "axis" in given:
        given["axis"] += added
    if "axes" in given:
        leading = range(added if value.op == "transpose" else 0)
        given["axes"] = (*leading, *(axis + added for axis in given["axes"]))
    return Value(value.op, shape, inputs, given)


def _padded(shape: Shape) -> Shape:
    return (1,) * (RANK - len(shape)) + shape


def _reshaped(value: Value, shape: Shape) -> Value:
    return (value.inputs[0] if value.op == "reshape" else value).reshape(*shape)
