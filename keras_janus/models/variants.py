"""Models made from a ViT: with other arguments, another input size or another head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_janus.core.config import FIELDS, ViTConfig, count_classes
from keras_janus.core.grids import resize_positions
from keras_janus.core.schedule import Schedule
from keras_janus.models.layers import PatchEmbedding
from keras_janus.models.parts import Parts, make_parts, named_weights, parts_of
from keras_janus.models.presets import reset_classifier
from keras_janus.models.vit import ViT, arguments_of

# Bilinear shrinking blurs. Taking this share of each neighbour off a pixel undoes that, and lowers
# ViT-B's divergence at 160 pixels by a tenth, as a Lanczos filter would at several times the work.
_SHARPENING = 0.14


def altered(model: ViT, *, share: bool = False, **changes: Any) -> ViT:
    """A ViT like `model`, but for the arguments in `changes`.

    Weights that keep their name and shape are copied, and the others are random. With `share`,
    layers that the changes leave alone are `model`'s own.
    """
    arguments: dict[str, Any] = arguments_of(model) | {"_class_features": None}
    if changes.keys() & {"labels", "num_classes"}:
        arguments |= dict.fromkeys(("labels", "num_classes", "output_kind"))
    arguments |= changes
    arguments["num_classes"] = count_classes(arguments["labels"], arguments["num_classes"])
    config = ViTConfig(**{name: arguments[name] for name in FIELDS if name in arguments})
    if config.num_layers != model.num_layers:
        arguments["schedule"] = changes.get("schedule")
    old, parts = parts_of(model), make_parts(config, arguments["dtype"])
    if share and config.hidden_dim == model.hidden_dim:
        parts = _sharing(old, parts, same_input=config.image_shape == model.config.image_shape)
    copy, sources = ViT(**arguments, _parts=parts), named_weights(old)
    for name, weight in named_weights(parts).items():
        source = sources.get(name, weight)
        if source is not weight and source.shape == weight.shape:
            weight.assign(keras.ops.cast(source, weight.dtype))
    return copy


def resized(
    model: ViT,
    size: int | Sequence[int],
    *,
    share: bool = False,
    sharpen: bool = False,
    **changes: Any,
) -> ViT:
    """`model` for inputs of another `size`: a side, or `(height, width)`.

    The position embedding is interpolated, and the preprocessing and the schedule are scaled. With
    `sharpen`, the patches' kernel makes up for the blur of a bilinear shrink.
    """
    height, width = np.broadcast_to(size, 2).tolist()
    old = model.config
    shape = (*old.image_shape[:-3], height, width, old.image_shape[-1])
    new = replace(old, image_shape=shape, resize_to=None)
    if old.pooling == "flatten" and new.grid != old.grid:
        raise ValueError(
            f"A head that flattens the tokens needs its {old.grid} patches. Received: size={size!r}"
        )
    ratio, own = np.prod(new.grid) / np.prod(old.grid), model.schedule
    totals = (np.cumsum([own.merge, own.drop], axis=1) * ratio).round().astype(int)
    merge, drop = np.diff(totals, prepend=0)
    scaled = {
        "image_shape": shape,
        "resize_to": None,
        "preprocessing": model.preprocessing.for_size((height, width)).get_config(),
        "schedule": Schedule(merge, drop, own.method),
    }
    copy = altered(model, share=share, **scaled | changes)
    if old.rotary_base is None and new.grid != old.grid:
        table = keras.ops.convert_to_numpy(parts_of(model).embedding.positions)
        parts_of(copy).embedding.positions.assign(
            resize_positions(table, old.num_learned_tokens, old.grid, new.grid)
        )
    if sharpen and ratio < 1 and model.preprocessing.interpolation == "bilinear":
        _sharpen(parts_of(copy).embedding)
    return copy


def _sharpen(layer: PatchEmbedding) -> None:
    if layer.stem:
        return
    side, kernel = layer.patch_size, keras.ops.convert_to_numpy(layer.projection.kernel)
    neighbours = np.eye(side, k=1) + np.eye(side, k=-1)
    line = np.eye(side) + _SHARPENING * (np.diag(neighbours.sum(axis=1)) - neighbours)
    patches = kernel.astype(np.float32).reshape(layer.tubelet_size, side, side, -1)
    sharper = np.einsum("ay,bx,tyxd->tabd", line, line, patches, optimize=True)
    layer.projection.kernel.assign(sharper.reshape(kernel.shape))


def with_new_head(model: ViT, labels: Sequence[str], *, share: bool = False, **changes: Any) -> ViT:
    """`model`'s backbone under an untrained classifier for `labels`."""
    changes = {"normalize_features": False, **changes}
    backbone = altered(model, share=True, num_classes=None)
    copy = altered(backbone, share=share, labels=labels, **changes)
    reset_classifier(copy)
    return copy


def features_of(model: ViT) -> ViT:
    """A model that gives what `model`'s classifier reads.

    It shares the embedding and the blocks. The head's other weights, such as its norm, are copies.
    """
    return altered(model, share=True, num_classes=None)


def _sharing(old: Parts, new: Parts, same_input: bool) -> Parts:
    def description(layer: keras.layers.Layer) -> dict[str, Any]:
        return {**layer.get_config(), "trainable": True, "dtype": layer.dtype_policy.name}

    known = {layer.name: layer for layer in old.layers if same_input or layer is not old.embedding}

    def chosen(layer: Any) -> Any:
        twin = known.get(layer.name, layer)
        return twin if description(twin) == description(layer) else layer

    blocks = ([chosen(layer) for layer in layers] for layers in (new.attentions, new.mlps))
    return Parts(chosen(new.embedding), next(blocks), next(blocks), chosen(new.head))
