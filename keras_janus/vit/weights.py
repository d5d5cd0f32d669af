"""Moving a checkpoint's tensors, laid out for PyTorch, into a ViT."""

from collections.abc import Sequence

import keras
import numpy as np

from keras_janus.checkpoints.positions import resize_positions, sinusoid
from keras_janus.checkpoints.reading import Positions, Reading
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.vit.model import ViT, parts_of


def load_backbone(checkpoint: Checkpoint, reading: Reading, model: ViT) -> None:
    """Fills every weight of `model` up to its classifier."""
    parts, names, width = parts_of(model), reading.blocks, model.hidden_dim

    def linear(
        layer: keras.layers.Dense, paths: Sequence[str], biases: Sequence[str | None] = ()
    ) -> None:
        inputs, outputs = layer.kernel.shape[0], layer.units // len(paths)
        kernels = [checkpoint.take(f"{path}.weight", outputs, inputs) for path in paths]
        layer.kernel.assign(np.concatenate(kernels).T)
        biases = biases or [f"{path}.bias" for path in paths]
        zeros = np.zeros(outputs, np.float32)
        layer.bias.assign(
            np.concatenate([checkpoint.take(bias, outputs) if bias else zeros for bias in biases])
        )

    def norm(layer: keras.layers.LayerNormalization, path: str) -> None:
        layer.gamma.assign(checkpoint.take(f"{path}.weight", width))
        layer.beta.assign(checkpoint.take(f"{path}.bias", width))

    embedding = parts.embedding
    patch = (model.tubelet_size, model.patch_size, model.patch_size)[4 - len(model.image_shape) :]
    kernel = checkpoint.take(f"{reading.projection}.weight", width, model.image_shape[-1], *patch)
    embedding.projection.kernel.assign(np.moveaxis(kernel, (0, 1), (-1, -2)).reshape(-1, width))
    embedding.projection.bias.assign(checkpoint.take(f"{reading.projection}.bias", width))
    if reading.special_tokens:
        tokens = [checkpoint.take(name, 1, 1, width)[0] for name in reading.special_tokens]
        embedding.special_tokens.assign(np.concatenate(tokens))
    embedding.positions.assign(_positions(checkpoint, reading.positions, model))

    for index, (attention, mlp) in enumerate(zip(parts.attentions, parts.mlps, strict=True)):
        block = f"{names.path.format(index)}."
        norm(attention.norm, block + names.attention_norm)
        biases = [name and block + name for name in names.qkv_biases]
        linear(attention.qkv, [block + name for name in names.qkv], biases)
        linear(attention.projection, [block + names.attention_output])
        norm(mlp.norm, block + names.mlp_norm)
        linear(mlp.expansion, [block + names.mlp_input])
        linear(mlp.projection, [block + names.mlp_output])
        for layer, name in zip((attention, mlp), names.scales, strict=False):
            layer.scale.assign(checkpoint.take(block + name, width))
    if reading.final_norm:
        norm(parts.head.norm, reading.final_norm)


def load_classifier(checkpoint: Checkpoint, reading: Reading, model: ViT) -> None:
    """Fills the classifier. The mean of several is one layer over their tokens, side by side."""
    layer, paths = parts_of(model).head.classifier, reading.classifiers
    inputs = layer.kernel.shape[0] // len(paths)
    kernels = [checkpoint.take(f"{path}.weight", layer.units, inputs).T for path in paths]
    layer.kernel.assign(np.concatenate(kernels) / len(paths))
    layer.bias.assign(np.mean([checkpoint.take(f"{p}.bias", layer.units) for p in paths], axis=0))


def _positions(checkpoint: Checkpoint, positions: Positions, model: ViT) -> np.ndarray:
    old, width, special = positions.grid, model.hidden_dim, model.geometry.num_special
    rows, columns = (side // model.patch_size for side in model.image_shape[-3:-1])
    if positions.name is None:
        steps = model.image_shape[0] // model.tubelet_size
        tables = np.split(sinusoid(steps * old[0] * old[1], width), steps)
        return np.concatenate([resize_positions(t, 0, old, (rows, columns)) for t in tables])
    stored = special if positions.covers_special else 0
    table = checkpoint.take(positions.name, 1, stored + old[0] * old[1], width)[0]
    table = np.pad(table, ((special - stored, 0), (0, 0)))
    return resize_positions(table, special, old, (rows, columns), positions.antialias)
