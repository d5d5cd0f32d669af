"""One edge model as one TFLite file."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_janus.core.files import write_atomically
from keras_janus.export import checks, conversion, metadata
from keras_janus.export.portable_file import export_portable
from keras_janus.models.copying import ROUNDED_TOLERANCE, as_input, in_float32, input_shapes
from keras_janus.models.splitting import ORIGINS, prune, split
from keras_janus.models.vit import ViT


def export_tflite(
    edge: keras.Model,
    path: str | os.PathLike[str],
    quantize: str | None = None,
    *,
    portable: bool = False,
) -> Path:
    """Writes the edge half of `split`, or a whole ViT, as a TFLite file of builtin ops.

    The file has one signature. Its input is `images`, and its outputs are named as `edge`'s. Its
    metadata holds `edge`'s preprocessing and labels. It replaces `path` only after LiteRT has
    reloaded it and matched `edge`.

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
    shapes = input_shapes(edge) if isinstance(edge, keras.Model) else []
    if len(shapes) != 1 or None in shapes[0][1:]:
        raise ValueError(
            "`edge` must be a Keras model with one input of a fixed size, such as the first half "
            f"from `split`. Received: {type(edge).__name__} with inputs of {shapes}"
        )
    if path.is_dir():
        raise ValueError(f"`path` must name a file. Received the folder {path}")
    if portable:
        return export_portable(edge, path, quantize)
    if quantize == "float16":
        raise ValueError("Only a file with `portable=True` takes quantize='float16'")
    checks.check_exportable(edge, quantize)
    file = conversion.read_model(_verified_content(edge, quantize))
    write_atomically(path, metadata.with_metadata(file, edge.name, metadata.describe_plain(edge)))
    return path


def _verified_content(model: keras.Model, quantize: str | None) -> bytes:
    exact, shape = in_float32(model), input_shapes(model)[0][1:]
    forward = partial(_named_outputs, exact)
    content = conversion.convert(forward, exact, tf.TensorSpec((None, *shape), name="images"))
    run = partial(conversion.run_file, content)
    checks.verify(run, forward, shape, None)
    if exact is not model:  # The model itself rounds, and so may choose other merges.
        own = partial(_named_outputs, model)
        checks.verify(run, own, shape, "float16", limit=ROUNDED_TOLERANCE)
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


def _named_outputs(model: keras.Model, images: Any) -> dict[str, Any]:
    """A dict's go by their keys, a list's by their layers or places, and one is `logits`."""
    outputs = model(as_input(model, images), training=False)
    paths, values = zip(*keras.tree.flatten_with_path(outputs), strict=True)
    names = ["_".join(map(str, path)) or "logits" for path in paths]
    if isinstance(outputs, list | tuple):
        layers = list(getattr(model, "output_names", None) or ())
        names = layers if len(set(layers)) == len(values) else [f"output_{x}" for x in names]
    return dict(zip(names, values, strict=True))


def _unpruned(model: keras.Model) -> keras.Model | None:
    """The same blocks with every token, if `model` is known to remove some."""
    if model in ORIGINS:
        vit, plan = ORIGINS[model]
        return split(vit, plan.point, alpha=0)[0] if plan.schedule.prunes else None
    return prune(model, alpha=0) if isinstance(model, ViT) and model.schedule.prunes else None
