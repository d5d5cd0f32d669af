"""The workspace limit in a TensorFlow graph, in TFLite and in a SavedModel."""

import keras
import pytest

from keras_janus.mec import joining
from tests.mec.oracle import assert_close, needs_tensorflow, normal, twins

tf = pytest.importorskip("tensorflow")
pytestmark = needs_tensorflow

LIMIT = 1 << 20
IMAGE = (67, 64, 8)  # A prime number of rows, so that the last tile overlaps the one before.
FILTERS = 128  # An image's output is twice the limit.


def limited(batch):
    options = {"max_workspace_bytes": LIMIT}
    mec, native = twins((batch, *IMAGE), FILTERS, 3, padding="same", options=options)
    return keras.Sequential([keras.Input(IMAGE, batch), mec]), native


def run_tflite(content, images):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(source["index"], images.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(source["index"], images)
    interpreter.invoke()
    return interpreter, interpreter.get_tensor(result["index"])


def converted(model):
    return tf.lite.TFLiteConverter.from_keras_model(model).convert()


def operations_that_ran(function, images):
    """The result of a call, and the types of operation left after TensorFlow's optimizer."""
    from tensorflow.python.eager import context

    context.enable_run_metadata()
    try:
        result = function(images)
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    graph = functions[-1].post_optimization_graph
    bodies = {each.signature.name: each.node_def for each in graph.library.function}

    def reached(nodes):
        for node in nodes:
            yield node.op
            for value in node.attr.values():
                yield from reached(bodies.get(value.func.name, ()))

    return result, set(reached(graph.node))


@pytest.mark.parametrize("batch", [2, None])
def test_a_graph_writes_its_tiles_in_place(batch):
    (model, native), images = limited(batch), normal((2, *IMAGE))
    graph = tf.function(model, [tf.TensorSpec((batch, *IMAGE))], autograph=False)
    first, operations = operations_that_ran(graph, images)
    assert "InplaceUpdate" in operations
    assert "TensorListStack" not in operations
    graph(-images)  # It must not write into the first result.
    assert_close(first, native(images))


def test_two_calls_in_a_graph_do_not_share_an_output():
    (model, native), images = limited(1), normal((1, *IMAGE))
    first, second = tf.function(lambda x: (model(x), model(-x)), autograph=False)(images)
    assert_close(first, native(images))
    assert_close(second, native(-images))


@pytest.mark.parametrize("batch", [1, None])
def test_the_limit_holds_in_the_arena_of_tflite(batch):
    (model, native), images = limited(batch), normal((1, *IMAGE))
    # TFLite never writes a file's own output in place, so a layer follows, as in a network.
    model.add(keras.layers.MaxPooling2D(8))
    with pytest.warns(UserWarning, match="may exceed .* XNNPACK"):
        content = converted(model)
    interpreter, outputs = run_tflite(content, images)
    expected = native(images)
    assert_close(outputs, model.layers[-1](expected))

    results = [i for each in interpreter._get_ops_details() for i in each["outputs"]]
    sized = {t["index"] for t in interpreter.get_tensor_details() if t["shape"].prod() > 16}
    arrays = [interpreter.tensor(i)() for i in results if i in sized]
    span = max(a.ctypes.data + a.nbytes for a in arrays) - min(a.ctypes.data for a in arrays)
    assert span <= expected.numpy().nbytes + outputs.nbytes + LIMIT


def test_too_many_tiles_for_tflite_warn(monkeypatch):
    monkeypatch.setattr(joining, "MAX_UNROLLED", 2)
    (model, native), images = limited(1), normal((1, *IMAGE))
    with pytest.warns(UserWarning, match="above 2 TFLite holds a second copy"):
        content = converted(model)
    assert_close(run_tflite(content, images)[1], native(images))


def test_a_saved_model_warns_and_still_converts(tmp_path):
    (model, native), images = limited(None), normal((2, *IMAGE))
    with pytest.warns(UserWarning, match="a SavedModel holds a second copy"):
        model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(images), native(images))
    content = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    assert_close(run_tflite(content, images)[1], native(images))


@pytest.mark.parametrize("options", [{}, {"max_workspace_bytes": LIMIT}])
def test_a_graph_traced_for_tensorflow_still_converts(options):
    images = normal((2, 32, 32, 32))
    mec, native = twins(images.shape, 16, 3, options=options)
    graph = tf.function(mec, autograph=False).get_concrete_function(
        tf.TensorSpec((None, 32, 32, 32))
    )
    content = tf.lite.TFLiteConverter.from_concrete_functions([graph]).convert()
    assert_close(run_tflite(content, images)[1], native(images))
