"""Recorded operations as one ONNX file, whose `stage` input picks the function to run.

ONNX has no signatures. A session for each stage would bring a thread pool for each, or else one
that the whole process must share, so the stages are the leaves of a tree of `If` nodes. ONNX
Runtime copies a branch for each node above it, so the large weights are in a file beside it.
"""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from keras_janus.export.graph import Function, Value, in_order, int8_columns
from keras_janus.runtime.backends import ONNX_VERSION

_OPSET, _IR_VERSION = 20, 9
_RUNTIME_DOMAIN = "com.microsoft"
# AVX2 adds two uint8 x int8 products in 16 bits, which full-range weights would overflow.
_LARGEST_WEIGHT = 64
_ZERO = 32  # The byte that stands for 0 after an activation, whose values are mostly positive.
_LEAST_APART, _ALIGNMENT = 1024, 64  # In bytes.


def serialize(
    functions: Mapping[str, Function], quantize: str | None, store: Callable[[bytearray], str]
) -> bytes:
    """Every input is a flat vector, and empty where the stage has no use for it.

    The metadata lists the stages in order, with the names of each one's inputs and outputs.
    `store` puts the large weights beside the file, and gives their file's name.
    """
    writer = _Writer(functions, quantize)
    graph = writer.dispatch(list(functions.values()), 0)
    names = dict.fromkeys(name for function in functions.values() for name in function.inputs)
    graph.input.append(helper.make_tensor_value_info("stage", onnx.TensorProto.INT64, []))
    graph.input.extend(_described(name, [f"{name}_length"]) for name in names)
    opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(_RUNTIME_DOMAIN, 1)]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="keras_janus"
    )
    stages = {name: [list(f.inputs), list(f.outputs)] for name, f in functions.items()}
    helper.set_model_props(model, {"version": str(ONNX_VERSION), "stages": json.dumps(stages)})
    if writer.weights:
        _name_weights(model.graph, store(writer.weights))
    return model.SerializeToString()


def _name_weights(graph: onnx.GraphProto, name: str) -> None:
    for tensor in graph.initializer:
        if tensor.external_data:
            tensor.external_data.add(key="location", value=name)
    for node in graph.node:
        for branch in node.attribute if node.op_type == "If" else ():
            _name_weights(branch.g, name)


def _described(name: str, shape: Sequence[Any] | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


class _Writer:
    def __init__(self, functions: Mapping[str, Function], quantize: str | None) -> None:
        self._quantize, self._numbers = quantize, itertools.count()
        self.weights = bytearray()
        self._outputs = max(len(function.outputs) for function in functions.values())

    def dispatch(self, functions: list[Function], first: int) -> onnx.GraphProto:
        """The graph that runs the one of `functions` whose number, from `first`, is `stage`."""
        half, branches = len(functions) // 2, {}
        if half:
            branches["then_branch"] = self.dispatch(functions[:half], first)
            branches["else_branch"] = self.dispatch(functions[half:], first + half)
        self._graph = graph = onnx.GraphProto(name=self._name())
        if half:
            earlier = self._node("Less", "stage", self._integers(first + half))
            outputs = [self._name() for _ in range(self._outputs)]
            graph.node.append(helper.make_node("If", [earlier], outputs, **branches))
        else:
            outputs = self._function(functions[0])
        graph.output.extend(map(_described, outputs))
        return graph

    def _function(self, function: Function) -> list[str]:
        self._known = {
            value: self._node("Reshape", name, self._integers(value.shape))
            for name, value in function.inputs.items()
        }
        for value in in_order(function.outputs.values(), self._known):
            self._known[value] = self._lower(value)
        outputs = [self._known[value] for value in function.outputs.values()]
        spare = range(self._outputs - len(outputs))
        return outputs + [self._node("Identity", self._constant(np.empty(0, "f4"))) for _ in spare]

    def _lower(self, value: Value) -> str:  # noqa: C901  (a flat table of operators)
        given, inputs = value.attributes, [self._known[x] for x in value.inputs]
        match value.op:
            case "constant":
                return self._constant(given["values"])
            case "reshape":
                return self._node("Reshape", *inputs, self._integers(value.shape))
            case "transpose":
                return self._node("Transpose", *inputs, perm=given["axes"])
            case "slice":
                start, length = given["start"], value.shape[given["axis"]]
                bounds = start, 2**62 if length == -1 else start + length, given["axis"]
                return self._node("Slice", *inputs, *(self._integers([n]) for n in bounds))
            case "concatenate":
                return self._node("Concat", *inputs, axis=given["axis"])
            case "matmul":
                transposed = int(given["transposed"])
                return self._node("FusedMatMul", *inputs, transB=transposed, domain=_RUNTIME_DOMAIN)
            case "dense":
                return self._dense(inputs[0], **given)
            case "convolution":
                planar = self._node("Transpose", *inputs, perm=(0, 3, 1, 2))
                weights = given["kernel"].transpose(3, 2, 0, 1), given["bias"]
                options = {"strides": [given["stride"]] * 2, "auto_pad": "SAME_UPPER"}
                planar = self._node("Conv", planar, *map(self._constant, weights), **options)
                return self._node("Transpose", planar, perm=(0, 2, 3, 1))
            case "layer_norm":
                gamma = self._constant(given["gamma"])
                return self._node("LayerNormalization", *inputs, gamma, epsilon=given["epsilon"])
            case "mean" | "sum" | "max":
                axes = self._integers(given["axes"])
                return self._node(f"Reduce{value.op.title()}", *inputs, axes)
            case "rsqrt":
                return self._node("Reciprocal", self._node("Sqrt", *inputs))
            case "gelu_tanh":
                return self._node("Gelu", *inputs, approximate="tanh")
        return self._node(value.op.title(), *inputs)

    def _dense(self, x: str, kernel: np.ndarray, bias: np.ndarray, floor: float | None) -> str:
        node, offsets = self._node, self._constant(bias)
        if self._quantize != "int8":
            return node("Gemm", x, self._constant(kernel), offsets)
        weights = map(self._constant, int8_columns(kernel, _LARGEST_WEIGHT))
        if floor is None:
            return node("DynamicQuantizeMatMul", x, *weights, "", offsets, domain=_RUNTIME_DOMAIN)
        # That operator gives all tokens one step, and after an activation a few tokens dwarf the
        # rest. With a step for each, ViT-B's divergence from the float model is a quarter.
        zero, one = self._constant(np.array(_ZERO, "u1")), self._constant(np.array(1, "f4"))
        highest = node("ReduceMax", x, self._integers([1]))
        steps = node("Div", highest, self._constant(np.array(255 - _ZERO, "f4")))
        steps = node("Max", steps, self._constant(np.array(1e-12 - floor / _ZERO, "f4")))
        flat = node("Reshape", steps, self._integers([-1]))
        x = node("QuantizeLinear", x, flat, node("Expand", zero, node("Shape", flat)), axis=0)
        whole, scales = weights
        x = node("MatMulIntegerToFloat", x, whole, one, scales, zero, domain=_RUNTIME_DOMAIN)
        return node("Add", node("Mul", x, steps), offsets)

    def _node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = self._name()
        self._graph.node.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def _integers(self, values: Any) -> str:
        return self._constant(np.array(values, np.int64))

    def _constant(self, array: np.ndarray) -> str:
        tensor = numpy_helper.from_array(array, self._name())
        if array.nbytes >= _LEAST_APART:
            self.weights += bytes(-len(self.weights) % _ALIGNMENT)
            tensor.external_data.add(key="offset", value=str(len(self.weights)))
            tensor.external_data.add(key="length", value=str(array.nbytes))
            self.weights += tensor.raw_data
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
        self._graph.initializer.append(tensor)
        return tensor.name

    def _name(self) -> str:
        return f"v{next(self._numbers)}"
