"""Time and memory in TFLite of MECConv2D, an im2col graph and the builtin CONV_2D.

    python benchmarks/mec_tflite.py [--layers cv1 cv2 ...]

Takes about two minutes, most of it converting. Each of the paper's layers runs at batch 1, with
TFLite's own kernels and with XNNPACK, and is followed by one cheap operation as in a network.
Times are CPU times on one thread. The arena is TFLite's block for temporary tensors. Resident
memory adds packed weights and XNNPACK's own buffers. Both leave out the layer's input and output.
Needs Linux and glibc.
"""

import argparse
import contextlib
import io
import json
import warnings
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from mec import (
    RESULTS,
    median_milliseconds,
    peak_bytes,
    return_freed_memory_at_once,
    use_one_thread,
)

KERNELS = {
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.AUTO,
}
METHODS = ["native", "im2col", "mec", "limited"]
SAMPLE = np.s_[:, ::16, ::16]  # What the operation after the layer keeps of its output.


def convert(method, layer_name, weights):
    import keras
    import mec_methods
    import tensorflow as tf

    side, channels, taps, filters, stride = mec_methods.LAYERS[layer_name]
    layer = mec_methods.METHODS[method](filters, taps, stride)
    images = keras.Input((side, side, channels), batch_size=1)
    model = keras.Model(images, layer(images)[SAMPLE])
    layer.set_weights(weights)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        return tf.lite.TFLiteConverter.from_keras_model(model).convert()


def start(content, kernels, images):
    """An interpreter that has run once."""
    interpreter = Interpreter(
        model_content=content, num_threads=1, experimental_op_resolver_type=KERNELS[kernels]
    )
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], images)
    interpreter.invoke()
    return interpreter


def arena_bytes(interpreter):
    """The size of the block of memory that holds the input: TFLite has no call that tells it."""

    def span(index):
        with contextlib.suppress(ValueError, AttributeError):  # Unallocated, or a scalar.
            array = interpreter.tensor(index)()
            return array.ctypes.data, array.ctypes.data + array.nbytes

    inside, _ = span(interpreter.get_input_details()[0]["index"])
    spans = sorted(filter(None, (span(t["index"]) for t in interpreter.get_tensor_details())))
    first, last = spans[0]
    for begin, end in spans:
        if begin > last + 256:  # More than alignment and a few scalars.
            if first <= inside < last:
                break
            first = begin
        last = max(last, end)
    return last - first


def measure(layer_name, seconds):
    """`{measure: {(kernels, method): value}}` for one layer."""
    from mec_methods import LAYERS

    side, channels, taps, filters, stride = LAYERS[layer_name]
    rng = np.random.default_rng(0)
    images = rng.standard_normal((1, side, side, channels), "float32")
    weights = [rng.standard_normal(shape) for shape in [(taps, taps, channels, filters), filters]]
    ends = images.nbytes + 4 * filters * ((side - taps) // stride + 1) ** 2
    contents = {method: convert(method, layer_name, weights) for method in METHODS}

    running, resident, expected = {}, {}, None
    for kernels in KERNELS:
        for method, content in contents.items():
            key = kernels, method
            peak, running[key] = peak_bytes(start, content, kernels, images)
            resident[key] = max(peak - ends, 0)
            outputs = running[key].get_tensor(running[key].get_output_details()[0]["index"])
            expected = outputs if expected is None else expected
            np.testing.assert_allclose(outputs, expected, atol=1e-3 * np.abs(expected).max())
    return {
        "time": median_milliseconds({key: each.invoke for key, each in running.items()}, seconds),
        "arena": {("builtin", m): arena_bytes(running["builtin", m]) - ends for m in METHODS},
        "resident": resident,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [f"cv{n}" for n in range(1, 13)]
    parser.add_argument("--layers", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=float, default=0.5, help="timing effort for each layer")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()

    return_freed_memory_at_once()
    use_one_thread()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for layer in options.layers:
        for name, results in measure(layer, options.seconds).items():
            for kernels in sorted({kernels for kernels, _ in results}):
                values = {method: results[kernels, method] for method in METHODS}
                scale = 1 if name == "time" else 2**20
                cells = (f"{method}={value / scale:.2f}" for method, value in values.items())
                print(layer, name, kernels, *cells, flush=True)
                row = {"measure": name, "mode": f"TFLite, {kernels}", "layer": layer, "batch": 1}
                with options.results.open("a") as file:
                    print(json.dumps({**row, "values": values}), file=file)


if __name__ == "__main__":
    main()
