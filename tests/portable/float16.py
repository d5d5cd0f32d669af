"""Running a file on the CPU as a GPU would in float16."""

import copy

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType

from keras_janus.export.conversion import operator_name, read_model
from keras_janus.export.litert_writer import pack
from keras_janus.export.tflite import runner

_SMALLEST_NORMAL = 2.0**-14
_ONLY_MOVE_VALUES = ("RESHAPE", "TRANSPOSE", "SLICE", "CONCATENATION", "DEQUANTIZE")


def half_runner(content: bytes, **options: object):
    """As `runner`, in emulated float16 arithmetic."""
    # XNNPACK would remove a cast to float16 and back.
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return runner(emulated(content), experimental_op_resolver_type=plain, **options)


def emulated(content: bytes) -> bytes:
    """A copy of a portable file whose float constants and results are all rounded to float16.

    What is too large becomes infinite, and subnormal numbers become 0. Sums inside one operator
    stay float32.
    """
    model = read_model(content)
    graph = model.subgraphs[0]
    for tensor in graph.tensors:
        buffer = model.buffers[tensor.buffer]
        if tensor.type == schema.TensorType.FLOAT32 and buffer.data is not None:
            buffer.data = _rounded(buffer.data.view(np.float32)).view(np.uint8)
    model.buffers.append(schema.BufferT(np.array([_SMALLEST_NORMAL], np.float32).view(np.uint8)))
    graph.tensors.append(schema.TensorT([], buffer=len(model.buffers) - 1, name="smallest"))
    smallest, operators, graph.operators = len(graph.tensors) - 1, graph.operators, []
    codes = {}
    for name in ("CAST", "ABS", "GREATER_EQUAL", "MUL"):
        number, codes[name] = getattr(schema.BuiltinOperator, name), len(model.operatorCodes)
        model.operatorCodes.append(schema.OperatorCodeT(number, None, 1, number))

    def like(index: int, kind: str = "FLOAT32") -> int:
        graph.tensors.append(copy.copy(graph.tensors[index]))
        graph.tensors[-1].type = getattr(schema.TensorType, kind)
        return len(graph.tensors) - 1

    def emit(name: str, kind: str, *inputs: int) -> int:
        graph.operators.append(schema.OperatorT(codes[name], inputs, [like(inputs[0], kind)]))
        return len(graph.tensors) - 1

    for operator in operators:
        graph.operators.append(operator)
        if operator_name(model.operatorCodes[operator.opcodeIndex]) not in _ONLY_MOVE_VALUES:
            result, exact = operator.outputs[0], like(operator.outputs[0])
            operator.outputs = [exact]
            normal = emit("GREATER_EQUAL", "BOOL", emit("ABS", "FLOAT32", exact), smallest)
            flushed = emit("MUL", "FLOAT32", exact, emit("CAST", "FLOAT32", normal))
            # A cast comes last. LiteRT multiplies in place, and may overwrite such a result
            # through a reshaped view of it while it is still needed.
            emit("CAST", "FLOAT32", emit("CAST", "FLOAT16", flushed))
            graph.operators[-1].outputs = [result]
    return pack(model)


def _rounded(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16).astype(np.float32)
    return np.where(np.abs(halves) < _SMALLEST_NORMAL, np.float32(0), halves)
