"""What makes a TFLite file portable, checked on the file's own bytes."""

from collections.abc import Iterator

from ai_edge_litert import schema_py_generated as schema

from keras_janus.export.conversion import operator_name, read_model
from keras_janus.export.litert_writer import FLOAT16_VERSION, KEEP_RANK_VERSION, PER_CHANNEL_VERSION
from keras_janus.export.portable_graph import RANK

# Those that export/PORTABLE.md lists for a ViT. All are on the list of TFLite's GPU delegate.
OPERATORS = (
    *("ABS", "ADD", "BATCH_MATMUL", "CONCATENATION", "CONV_2D", "COS", "DEQUANTIZE", "DIV"),
    *("FLOOR", "FULLY_CONNECTED", "GELU", "LOG", "LOGISTIC", "MAXIMUM", "MEAN", "MINIMUM", "MUL"),
    *("REDUCE_MAX", "RELU", "RESHAPE", "RSQRT", "SIN", "SLICE", "SOFTMAX", "SQRT", "SQUARE"),
    *("SUB", "SUM", "TANH", "TRANSPOSE"),
)
_TYPES = {number: name for name, number in vars(schema.TensorType).items() if name.isupper()}


def check_portable(content: bytes) -> None:
    """Raises with every rule that the file breaks."""
    broken = list(dict.fromkeys(_broken_rules(read_model(content))))
    if broken:
        raise ValueError(f"The file is not portable: {'; '.join(broken)}")


def _broken_rules(model: schema.ModelT) -> Iterator[str]:
    if len(model.subgraphs) != 1:
        yield f"it has {len(model.subgraphs)} subgraphs"
    graph = model.subgraphs[0]
    for tensor in graph.tensors:
        shape, kind = _shape(tensor), _TYPES[tensor.type]
        stored = model.buffers[tensor.buffer].data is not None
        if tensor.shapeSignature is not None and -1 in tensor.shapeSignature:
            yield "a shape is not static"
        if len(shape) > RANK:
            yield f"a tensor has rank {len(shape)}"
        if kind != "FLOAT32" and not (stored and kind in ("FLOAT16", "INT8", "INT32")):
            yield f"a {'constant' if stored else 'computed'} tensor is {kind}"
    yield from _broken_by_operators(model, graph)


def _broken_by_operators(model: schema.ModelT, graph: schema.SubGraphT) -> Iterator[str]:
    for operator in graph.operators:
        code = model.operatorCodes[operator.opcodeIndex]
        name, needed = operator_name(code), _version(code, operator, graph)
        if name not in OPERATORS:
            yield f"it holds {name}"
        elif code.version != needed:
            yield f"{name} states version {code.version} and needs {needed}"
        if len(set(operator.inputs)) < len(operator.inputs):
            yield f"{name} reads one tensor twice"
        batches = {_shape(graph.tensors[index])[:1] for index in operator.outputs}
        if name != "DEQUANTIZE" and batches != {(1,)}:
            yield "a batch is not 1"


def _shape(tensor: schema.TensorT) -> tuple[int, ...]:
    return () if tensor.shape is None else tuple(tensor.shape)


def _version(
    code: schema.OperatorCodeT, operator: schema.OperatorT, graph: schema.SubGraphT
) -> int:
    name = operator_name(code)
    if name != "FULLY_CONNECTED":
        return FLOAT16_VERSION if name == "DEQUANTIZE" else 1
    if graph.tensors[operator.inputs[1]].type == schema.TensorType.INT8:
        return PER_CHANNEL_VERSION
    return KEEP_RANK_VERSION if operator.builtinOptions.keepNumDims else 1
