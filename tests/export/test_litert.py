"""What we write for LiteRT, and what we use of it."""

import re
from pathlib import Path

import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

import keras_janus as kj
from keras_janus.bundle.folder import Bundle

PRIVATE = "_interpreter_wrapper", "_subgraph_index", "_inputs", "_outputs"


def dense_versions(path):
    """Each FULLY_CONNECTED's version, and whether its weights have a scale for each channel."""
    model, found = flatbuffer_utils.read_model(str(path)), set()
    for graph in model.subgraphs:
        for operator in graph.operators:
            code = model.operatorCodes[operator.opcodeIndex]
            if code.builtinCode == schema.BuiltinOperator.FULLY_CONNECTED:
                scales = getattr(graph.tensors[operator.inputs[1]].quantization, "scale", None)
                found.add((code.version, scales is not None and len(scales) > 1))
    return found


def test_weights_by_channel_ask_for_a_runtime_that_knows_them(tiny_model, tiny_bundle, tmp_path):
    # TensorFlow's op_version.cc gives 12 for float inputs with per-channel int8 weights.
    small = Bundle.open(kj.export_bundle(tiny_model, tmp_path))
    assert dense_versions(small.file("edge")) == {(12, True)}
    assert dense_versions(Bundle.open(tiny_bundle).file("edge")) == {(1, False)}


def test_a_converted_file_does_too(tmp_path):
    edge, _ = kj.split(kj.ViT((16, 16, 3), 8, 1, 1, 32), 1)
    found = dense_versions(kj.export_tflite(edge, tmp_path / "edge.tflite", quantize="int8"))
    assert {version for version, by_channel in found if by_channel} == {12}


@pytest.mark.parametrize("name", PRIVATE)
def test_the_private_names_are_still_there_and_used_in_one_file(tiny_bundle, name):
    interpreter = Interpreter(model_path=str(Bundle.open(tiny_bundle).file("edge")))
    runner = interpreter.get_signature_runner("head")
    assert hasattr(runner, name), f"LiteRT has dropped {name}: mend runtime/litert.py"
    texts = {path: path.read_text() for path in Path(kj.__file__).parent.rglob("*.py")}
    users = [p.name for p, text in texts.items() if re.search(rf"(?<!self)\.{name}\b", text)]
    assert users == ["litert.py"]
