"""`MECConv2D` beside the native layer and im2col, on the paper's twelve layers and one thread."""

import ctypes
import os
from contextlib import redirect_stdout
from functools import partial

import numpy as np

from benchmarks.measure import in_turns, peak_mb

BATCH, TURNS, LIMIT, M_MMAP_THRESHOLD = 8, 3, 4 << 20, -3
# Input side, channels, kernel side, filters, stride.
LAYERS = {
    "cv1": (227, 3, 11, 96, 4),
    "cv2": (231, 3, 11, 96, 4),
    "cv3": (227, 3, 7, 64, 2),
    "cv4": (224, 64, 7, 64, 2),
    "cv5": (24, 96, 5, 256, 1),
    "cv6": (12, 256, 3, 512, 1),
    "cv7": (224, 3, 3, 64, 1),
    "cv8": (112, 64, 3, 128, 1),
    "cv9": (56, 64, 3, 64, 1),
    "cv10": (28, 128, 3, 128, 1),
    "cv11": (14, 256, 3, 256, 1),
    "cv12": (7, 512, 3, 512, 1),
}


def times(_work):
    for layer in LAYERS:
        calls, images = convolutions(layer)
        laps = in_turns(
            {k: lambda x, f=f: f(x).shape for k, f in calls.items()}, [images] * TURNS, 1
        )
        ms = {method: np.median(each.ms) for method, each in laps.items()}
        native = ms.pop("native")
        ratios = {f"{method}_ratio": each / native for method, each in ms.items()}
        yield "mec-time", {"layer": layer, "native_ms": native, **ratios}


def memory(_work):
    """The peak of a call, less its result."""
    without_pools()
    for layer in LAYERS:
        (calls, images), row = convolutions(layer), {"layer": layer}
        for method, call in calls.items():
            peak, outputs = peak_mb(partial(call, images))
            row[f"{method}_MB"] = round(max(peak - 4e-6 * outputs.shape.num_elements(), 0.0), 1)
        yield "mec-memory", row


def in_tflite(_work):
    """One image, on TFLite's own kernels, whose CONV_2D is im2col. The peak has all tensors."""
    without_pools()
    import keras
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    import keras_janus as kj

    def started(content):
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = Interpreter(None, content, None, 1, kernels)
        interpreter.allocate_tensors()
        interpreter.tensor(interpreter.get_input_details()[0]["index"])().fill(1)
        interpreter.invoke()
        return interpreter

    limited = partial(kj.MECConv2D, max_workspace_bytes=LIMIT)
    for layer, (side, channels, taps, filters, stride) in LAYERS.items():
        row, calls = {"layer": layer}, {}
        for method, kind in (("native", keras.layers.Conv2D), ("limited", limited)):
            images = keras.Input((side, side, channels), batch_size=1)
            # As in a network, the layer's output is not the file's.
            model = keras.Model(images, kind(filters, taps, stride)(images)[:, ::16, ::16])
            with redirect_stdout(None):
                content = tf.lite.TFLiteConverter.from_keras_model(model).convert()
            row[f"{method}_MB"], interpreter = peak_mb(partial(started, content))
            calls[method] = lambda _, interpreter=interpreter: interpreter.invoke()
        native, ours = (np.median(x.ms) for x in in_turns(calls, range(3 * TURNS), 3).values())
        yield "mec-tflite", row | {"native_ms": native, "limited_ratio": ours / native}


def without_pools():
    """Those of TensorFlow and malloc would hide a peak."""
    os.environ["TF_ONEDNN_USE_SYSTEM_ALLOCATOR"] = "1"
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 16 << 10)


def convolutions(layer):
    """A graph for each method, which has given the native layer's result, and their input."""
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")
    import keras
    import tensorflow as tf

    import keras_janus as kj

    side, channels, taps, filters, stride = LAYERS[layer]
    images, outputs = tf.random.normal((BATCH, side, side, channels)), (side - taps) // stride + 1
    native = keras.layers.Conv2D(filters, taps, stride)
    expected = native(images)

    def im2col(images):  # One gather of whole pixels is faster than `extract_patches`.
        reads = np.arange(outputs)[:, None] * stride + np.arange(taps)
        pixels = (reads[:, None, :, None] * side + reads[None, :, None, :]).ravel()
        windows = tf.gather(tf.reshape(images, (BATCH, -1, channels)), pixels, axis=1)
        kernel = tf.reshape(native.kernel, (-1, filters))
        product = tf.nn.bias_add(tf.reshape(windows, (-1, kernel.shape[0])) @ kernel, native.bias)
        return tf.reshape(product, expected.shape)

    methods = {"native": native, "im2col": im2col}
    for name, limit in (("MEC", None), ("limited", LIMIT)):
        methods[name] = kj.MECConv2D(filters, taps, stride, max_workspace_bytes=limit)
        methods[name].build(images.shape)
        methods[name].set_weights(native.get_weights())
    graphs = {name: tf.function(method, autograph=False) for name, method in methods.items()}
    for graph in graphs.values():
        if not (error := tf.reduce_max(abs(graph(images) - expected))) < 1e-3:
            raise RuntimeError(f"A method is off by {error} on {layer}")
    return graphs, images
