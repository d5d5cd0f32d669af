"""One edge model as one TFLite file."""

import os
from functools import partial
from pathlib import Path

import keras
import tensorflow as tf

from keras_janus.core.files import write_atomically
from keras_janus.export import checks, conversion
from keras_janus.export.portable_file import export_portable
from keras_janus.export.precision import in_float32
from keras_janus.vit.model import ViT
from keras_janus.vit.splitting import ORIGINS, prune, split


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
    >>> from ai_edge_litert.interpreter import Interpreter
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
    write_atomically(path, _verified_content(edge, quantize))
    return path


def _verified_content(model: keras.Model, quantize: str | None) -> bytes:
    exact, shape = in_float32(model), tuple(model.inputs[0].shape[1:])

    def forward(images: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = exact(images, training=False)
        return outputs if isinstance(outputs, dict) else {"logits": outputs}

    content = conversion.convert(forward, exact, tf.TensorSpec((None, *shape), name="images"))
    checks.verify(partial(conversion.run_file, content), forward, shape, None)
    if not (quantize and exact.weights):
        return content
    content = conversion.with_int8_weights(content, conversion.DENSE_LAYERS)
    # Of any other model, such as a half that was loaded, we cannot tell whether it prunes.
    limit = None if model in ORIGINS or isinstance(model, ViT) else checks.LOOSE_LIMIT
    plain = _unpruned(model)
    apart = None if plain is None else lambda: _verified_content(plain, quantize)
    checks.verify(
        partial(conversion.run_file, content), forward, shape, quantize, limit=limit, apart=apart
    )
    return content


def _unpruned(model: keras.Model) -> keras.Model | None:
    """The same blocks with every token, if `model` is known to remove some."""
    if model in ORIGINS:
        vit, plan = ORIGINS[model]
        return split(vit, plan.point, alpha=0)[0] if plan.schedule.prunes else None
    return prune(model, alpha=0) if isinstance(model, ViT) and model.schedule.prunes else None
