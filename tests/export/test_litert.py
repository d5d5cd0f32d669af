"""What we write for LiteRT, and what we use of it."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.runtime.backends import LiteRTFile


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
    small = BundleFolder.open(kj.export_bundle(tiny_model, tmp_path))
    assert dense_versions(small.file("edge")) == {(12, True)}
    assert dense_versions(BundleFolder.open(tiny_bundle).file("edge")) == {(1, False)}


def test_a_converted_file_does_too(tmp_path):
    edge, _ = kj.split(kj.ViT((16, 16, 3), 8, 1, 1, 32), 1)
    found = dense_versions(kj.export_tflite(edge, tmp_path / "edge.tflite", quantize="int8"))
    assert {version for version, by_channel in found if by_channel} == {12}


def test_our_runner_on_private_names_gives_what_the_public_one_does(tiny_bundle):
    path, rng = BundleFolder.open(tiny_bundle).file("edge"), np.random.default_rng(0)
    ours, interpreter = LiteRTFile(path, 1, ()), Interpreter(model_path=str(path))
    for count in (9, 9, 37, 5):  # The same buffers again, then larger ones, then smaller ones.
        for stage in interpreter.get_signature_list():
            theirs = interpreter.get_signature_runner(stage)
            inputs = {
                name: rng.uniform(1, 2, [count if n < 0 else n for n in x["shape_signature"]])
                for name, x in theirs.get_input_details().items()
            }
            inputs = {name: x.astype(np.float32) for name, x in inputs.items()}
            got, wanted = ours(stage, inputs), theirs(**inputs)
            assert got.keys() == wanted.keys()
            for name, values in wanted.items():
                np.testing.assert_allclose(got[name], values, atol=1e-5, strict=True)
