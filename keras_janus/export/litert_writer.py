"""Recorded operations as a TFLite file, with a signature for each function.

Writing the file directly takes seconds where TensorFlow's converter takes minutes and several
copies of the weights, and it holds exactly these operators, at their true versions.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_janus.export.graph import Function, Shape, Value, in_order, int8_columns

# The first version of FULLY_CONNECTED that scales int8 weights by channel under float inputs.
# An older runtime that is told less takes the first channel's scale for all, without a word.
PER_CHANNEL_VERSION = 12
KEEP_RANK_VERSION = 5  # Of FULLY_CONNECTED.
FLOAT16_VERSION = 3  # Of DEQUANTIZE.
_ALIGNMENT = 16
_SAMPLE_TOKENS = 16  # A token axis has this length until the caller resizes it.
# An operation is the builtin operator of its name, but for these.
_RENAMED = {
    "concatenate": "CONCATENATION",
    "matmul": "BATCH_MATMUL",
    "dense": "FULLY_CONNECTED",
    "convolution": "CONV_2D",
    "max": "REDUCE_MAX",
    "sigmoid": "LOGISTIC",
    "gelu_tanh": "GELU",
}
_OPTIONS = {
    "add": schema.AddOptionsT(),
    "sub": schema.SubOptionsT(),
    "mul": schema.MulOptionsT(),
    "div": schema.DivOptionsT(),
    "gelu": schema.GeluOptionsT(approximate=False),
    "gelu_tanh": schema.GeluOptionsT(approximate=True),
    "softmax": schema.SoftmaxOptionsT(beta=1.0),
}


def serialize(functions: Mapping[str, Function], quantize: str | None) -> bytes:
    """With "int8", dense weights are stored by channel, and XNNPACK quantises each token."""
    model = schema.ModelT(3, [], [], b"keras_janus", [schema.BufferT()], signatureDefs=[])
    for number, (name, function) in enumerate(functions.items()):
        graph = schema.SubGraphT(tensors=[], operators=[], name=name)
        writer = Subgraph(model, graph, quantize)
        inputs = {key: writer.tensor(x.shape) for key, x in function.inputs.items()}
        outputs = writer.write(function, inputs)
        graph.inputs, graph.outputs = list(inputs.values()), list(outputs.values())
        model.subgraphs.append(graph)
        sides = _named(graph, inputs), _named(graph, outputs)
        model.signatureDefs.append(schema.SignatureDefT(*sides, name, number))
    return pack(model)


def extend(model: schema.ModelT, function: Function, quantize: str | None) -> None:
    """Runs `function` on the outputs of a model with one signature, which then gives its own."""
    graph, (signature,) = model.subgraphs[0], model.signatureDefs
    former = {entry.name.decode(): entry.tensorIndex for entry in signature.outputs}
    outputs = Subgraph(model, graph, quantize).write(function, former)
    graph.outputs, signature.outputs = list(outputs.values()), _named(graph, outputs)


def replace_operators(model: schema.ModelT, name: str, by: Callable[[Shape], Function]) -> None:
    """In place of each such operator of one input, runs the function for that input's shape."""
    graph, number = model.subgraphs[0], getattr(schema.BuiltinOperator, name)
    former, graph.operators = graph.operators, []
    for operator in former:
        if model.operatorCodes[operator.opcodeIndex].builtinCode != number:
            graph.operators.append(operator)
            continue
        function = by(tuple(map(int, graph.tensors[operator.inputs[0]].shape)))
        Subgraph(model, graph, None).write(
            function, dict.fromkeys(function.inputs, operator.inputs[0])
        )
        graph.operators[-1].outputs = operator.outputs
        graph.tensors.pop()  # The function's own output.
    used = sorted({operator.opcodeIndex for operator in graph.operators})
    model.operatorCodes = [model.operatorCodes[index] for index in used]
    for operator in graph.operators:
        operator.opcodeIndex = used.index(operator.opcodeIndex)


def pack(model: schema.ModelT) -> bytes:
    """The file, without the buffers that nothing reads any more."""
    readers = [*(t for graph in model.subgraphs for t in graph.tensors), *(model.metadata or ())]
    read = {reader.buffer for reader in readers}
    model.buffers = [
        _AlignedBuffer(x.data) if index in read and x.data is not None else schema.BufferT()
        for index, x in enumerate(model.buffers)
    ]
    size = sum(len(x.data) + 64 for x in model.buffers if x.data is not None)
    builder = flatbuffers.Builder(min(size, 2**30))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _named(graph: schema.SubGraphT, tensors: Mapping[str, int]) -> list[schema.TensorMapT]:
    """Gives these tensors their names, and returns them as one side of a signature."""
    for name, index in tensors.items():
        graph.tensors[index].name = name.encode()
    return [schema.TensorMapT(name.encode(), index) for name, index in tensors.items()]


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


class Subgraph:
    """Adds tensors and operators to the end of `graph`. `quantize` is for its dense weights."""

    def __init__(self, model: schema.ModelT, graph: schema.SubGraphT, quantize: str | None) -> None:
        self._model, self._graph, self._quantize = model, graph, quantize
        self._index: dict[Value, int] = {}

    def write(self, function: Function, inputs: Mapping[str, int]) -> dict[str, int]:
        """Adds its operators. Tensors go by their places in the graph."""
        self._index = {value: inputs[name] for name, value in function.inputs.items()}
        self._lower(*function.outputs.values())
        return {name: self._index[value] for name, value in function.outputs.items()}

    def _lower(self, *outputs: Value) -> int:
        for value in in_order(outputs, self._index):
            self._index[value] = self._lower_one(value)
        return self._index[outputs[0]]

    def _lower_one(self, value: Value) -> int:  # noqa: C901  (a flat table of operators)
        given, inputs = value.attributes, [self._index[x] for x in value.inputs]
        name = _RENAMED.get(value.op, value.op.upper())

        def emit(options: Any, *more: int, version: int = 1) -> int:
            output = self.tensor(value.shape)
            self._operator(name, options, [*inputs, *more], output, version)
            return output

        match value.op:
            case "constant":
                return self._constant(given["values"])
            case "reshape":
                return emit(None, self._integers(value.shape))
            case "transpose":
                return emit(None, self._integers(given["axes"]))
            case "slice":
                start, size = [0] * len(value.shape), list(value.shape)
                start[given["axis"]] = given["start"]
                return emit(None, self._integers(start), self._integers(size))
            case "concatenate":
                return emit(schema.ConcatenationOptionsT(given["axis"]))
            case "matmul":
                return emit(schema.BatchMatMulOptionsT(adjY=given["transposed"]))
            case "dense":
                quantize = None if given.get("exact") else self._quantize
                small, keep = quantize == "int8", len(value.shape) > 2
                options = schema.FullyConnectedOptionsT(
                    keepNumDims=keep, asymmetricQuantizeInputs=small
                )
                weights = given["kernel"].T
                self.store(kernel := self.tensor(weights.shape), weights, quantize)
                version = PER_CHANNEL_VERSION if small else KEEP_RANK_VERSION if keep else 1
                return emit(options, kernel, self._constant(given["bias"]), version=version)
            case "convolution":
                options = schema.Conv2DOptionsT(schema.Padding.SAME, *[given["stride"]] * 2)
                kernel = self._constant(np.moveaxis(given["kernel"], -1, 0))
                return emit(options, kernel, self._constant(given["bias"]))
            case "layer_norm":
                centred = value.inputs[0] - value.inputs[0].reduce("mean", -1)
                spread = (centred * centred).reduce("mean", -1) + given["epsilon"]
                return self._lower(centred * spread.apply("rsqrt") * given["gamma"])
            case "mean" | "sum" | "max":
                options = schema.ReducerOptionsT(keepDims=True)
                return emit(options, self._integers(given["axes"]))
        return emit(_OPTIONS.get(value.op))

    def _operator(
        self, name: str, options: Any, inputs: list[int], output: int, version: int
    ) -> None:
        codes, number = self._model.operatorCodes, getattr(schema.BuiltinOperator, name)
        known = [(code.builtinCode, code.version) for code in codes]
        if (number, version) not in known:
            codes.append(schema.OperatorCodeT(min(number, 127), None, version, number))
            known.append((number, version))
        kind = getattr(schema.BuiltinOptions, type(options).__name__[:-1]) if options else 0
        operator = schema.OperatorT(known.index((number, version)), inputs, [output], kind, options)
        self._graph.operators.append(operator)

    def store(self, index: int, values: np.ndarray, quantize: str | None = None) -> None:
        """Gives a tensor these values. All rounding of weights for LiteRT is done here.

        With "int8" each output channel, the first axis, has its own scale. With "float16" an
        operator that widens them again is added.
        """
        tensor, buffers = self._graph.tensors[index], self._model.buffers
        if quantize == "float16":
            tensor.buffer, halves = 0, self._constant(values.astype(np.float16))
            self._operator("DEQUANTIZE", None, [halves], index, FLOAT16_VERSION)
            return
        if quantize == "int8":
            whole, scales = int8_columns(values.reshape(len(values), -1).T)
            values, zeros = whole.T, np.zeros(len(scales), np.int64)
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=zeros)
        tensor.type = getattr(schema.TensorType, values.dtype.name.upper())
        tensor.buffer = len(buffers)
        buffers.append(schema.BufferT(values.ravel().view(np.uint8)))

    def _integers(self, values: Sequence[int]) -> int:
        return self._constant(np.array(values, np.int32))

    def _constant(self, array: np.ndarray) -> int:
        self.store(index := self.tensor(array.shape), array)
        return index

    def tensor(self, shape: Sequence[int]) -> int:
        tensors = self._graph.tensors
        tensors.append(
            schema.TensorT(
                [_SAMPLE_TOKENS if length == -1 else length for length in shape],
                schema.TensorType.FLOAT32,
                name=str(len(tensors)),
                shapeSignature=list(shape) if -1 in shape else None,
                hasRank=True,
            )
        )
        return len(tensors) - 1
