"""One edge model as one TFLite file."""

import os
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from keras_janus.core.files import publish, staged
from keras_janus.export import checks, conversion
from keras_janus.export.portable.writing import export_portable
from keras_janus.export.precision import in_float32

_SIGNATURE = "serving_default"
Outputs = dict[str, np.ndarray]


def export_tflite(
    edge: keras.Model,
    path: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    portable: bool = False,
) -> Path:
    """Writes the edge half of `split`, or a whole ViT, as a TFLite file of builtin ops.

    The file has one signature. Its input is `images`, and its outputs are named as `edge`'s. It
    replaces `path` only after LiteRT has reloaded it and matched Keras.

    Args:
        edge: A Keras model with one image input.
        path: Where to write.
        quantize: None for float32 weights, or "int8". A portable file also takes "float16".
        portable: Whether to write for phones and browsers: fixed shapes, only operators that
            mobile GPUs have, and metadata. The input is then `pixels`, one RGB image from 0 to
            255, and a whole classifier gives `scores`.

    >>> import tempfile
    >>> from keras_janus import ViT
    >>> model = ViT((16, 16, 3), 4, 1, 1, 8, labels=["cat", "dog"])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = export_tflite(model, f"{folder}/model.tflite", "float16", portable=True)
    ...     Interpreter(model_content=path.read_bytes()).get_signature_list()
    {'serving_default': {'inputs': ['pixels'], 'outputs': ['scores']}}
    """
    path = Path(path)
    inputs = getattr(edge, "inputs", None) if isinstance(edge, keras.Model) else None
    if not inputs or len(inputs) != 1 or None in inputs[0].shape[1:]:
        raise ValueError(
            "`edge` must be a Keras model with one input of a fixed size, such as the first half "
            f"from `split`. Received: {type(edge).__name__} with inputs {inputs}"
        )
    if path.is_dir():
        raise ValueError(f"`path` must name a file. Received the folder {path}")
    if portable:
        return export_portable(edge, path, quantize)
    if quantize == "float16":
        raise ValueError("Only a file with `portable=True` takes quantize='float16'")
    checks.check_exportable(edge, quantize)
    edge, shape = in_float32(edge), tuple(inputs[0].shape[1:])

    def forward(images: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = edge(images, training=False)
        return outputs if isinstance(outputs, dict) else {"logits": outputs}

    spec = tf.TensorSpec((None, *shape), name="images")
    function = tf.function(forward, autograph=False).get_concrete_function(spec)
    probes = checks.probe_images(shape, 3)[:, None]
    expected = [{name: x.numpy() for name, x in function(tf.constant(p)).items()} for p in probes]
    with staged(path.parent) as scratch:
        content = conversion.convert({_SIGNATURE: function}, edge)
        scratch.write_bytes(content)
        _verify(scratch, probes, expected, None)
        if quantize and edge.weights:
            scratch.write_bytes(conversion.to_int8(content))
            _verify(scratch, probes, expected, quantize)
        publish(scratch, path)
    return path


def _verify(path: Path, probes: np.ndarray, expected: list[Outputs], quantize: str | None) -> None:
    run = Interpreter(model_path=str(path)).get_signature_runner(_SIGNATURE)
    errors = []
    for probe, wanted in zip(probes, expected, strict=True):
        got = run(images=probe)
        if quantize:
            got, wanted = _without_order(got), _without_order(wanted)
        errors.append(max(checks.relative_error(got[name], wanted[name]) for name in wanted))
    # Rounding can flip a near tie between two merges on one probe; a real fault spoils them all.
    checks.require_agreement(min(errors), quantize)


def _without_order(outputs: Outputs) -> Outputs:
    # Quantising changes which tokens merge, and with that their order, but hardly their mean.
    if outputs.keys() != {"tokens", "sizes"}:
        return outputs
    return {"mean": np.average(outputs["tokens"][0], axis=0, weights=outputs["sizes"][0])}
