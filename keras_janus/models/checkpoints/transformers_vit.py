"""The reader for transformers' `ViTForImageClassification`."""

from typing import Any

import keras
import numpy as np
from PIL import Image

from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.checkpoints.positions import resize_positions
from keras_janus.models.checkpoints.source import Checkpoint
from keras_janus.models.vit import ViT, parts_of

_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}


def read_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """The `ViT` arguments that the checkpoint describes."""
    config = checkpoint.config
    preprocessing = _read_preprocessing(checkpoint)
    names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    activation = config.get("hidden_act", "gelu")
    return {
        "image_shape": (*preprocessing.size, config.get("num_channels", 3)),
        "patch_size": config.get("patch_size", 16),
        "num_layers": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 12),
        "hidden_dim": config.get("hidden_size", 768),
        "mlp_dim": config.get("intermediate_size", 3072),
        "labels": [names[key] for key in sorted(names, key=int)],
        "activation": _ACTIVATIONS.get(activation, activation),
        "layer_norm_epsilon": config.get("layer_norm_eps", 1e-12),
        "dropout_rate": config.get("hidden_dropout_prob", 0.0),
        "preprocessing": preprocessing,
    }


def load_weights(checkpoint: Checkpoint, model: ViT) -> None:
    """Fills every weight of `model`."""
    parts, width, patch = parts_of(model), model.hidden_dim, model.patch_size

    def linear(layer: keras.layers.Dense, *names: str) -> None:
        inputs, outputs = layer.kernel.shape[0], layer.units // len(names)
        kernels = [checkpoint.take(f"{name}.weight", outputs, inputs) for name in names]
        layer.kernel.assign(np.concatenate(kernels).T)
        layer.bias.assign(np.concatenate([checkpoint.take(f"{n}.bias", outputs) for n in names]))

    def norm(layer: keras.layers.LayerNormalization, name: str) -> None:
        layer.gamma.assign(checkpoint.take(f"{name}.weight", width))
        layer.beta.assign(checkpoint.take(f"{name}.bias", width))

    embedding, name = parts.embedding, "vit.embeddings.patch_embeddings.projection"
    kernel = checkpoint.take(f"{name}.weight", width, model.image_shape[-1], patch, patch)
    embedding.projection.kernel.assign(kernel.transpose(2, 3, 1, 0).reshape(-1, width))
    embedding.projection.bias.assign(checkpoint.take(f"{name}.bias", width))
    embedding.special_tokens.assign(checkpoint.take("vit.embeddings.cls_token", 1, 1, width)[0])
    rows, columns = (side // patch for side in _pair(checkpoint.config.get("image_size", 224)))
    table = checkpoint.take("vit.embeddings.position_embeddings", 1, rows * columns + 1, width)
    grid = (model.image_shape[0] // patch, model.image_shape[1] // patch)
    embedding.positions.assign(resize_positions(table[0], 1, (rows, columns), grid))

    for index, (attention, mlp) in enumerate(zip(parts.attentions, parts.mlps, strict=True)):
        block = f"vit.encoder.layer.{index}"
        norm(attention.norm, f"{block}.layernorm_before")
        roles = ("query", "key", "value")
        linear(attention.qkv, *(f"{block}.attention.attention.{role}" for role in roles))
        linear(attention.projection, f"{block}.attention.output.dense")
        norm(mlp.norm, f"{block}.layernorm_after")
        linear(mlp.expansion, f"{block}.intermediate.dense")
        linear(mlp.projection, f"{block}.output.dense")
    norm(parts.head.norm, "vit.layernorm")
    linear(parts.head.classifier, "classifier")


def _read_preprocessing(checkpoint: Checkpoint) -> Preprocessing:
    config = checkpoint.read_json("preprocessor_config.json") or {}
    size = _pair(config.get("size") or checkpoint.config.get("image_size", 224))
    channels = checkpoint.config.get("num_channels", 3)
    normalize = config.get("do_normalize", True)

    def per_channel(value: Any) -> tuple[float, ...]:
        return tuple(np.broadcast_to(value, channels).tolist())

    return Preprocessing(
        size=size,
        interpolation=Image.Resampling(config.get("resample", 2)).name.lower(),
        scale=config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0,
        mean=per_channel(config.get("image_mean", 0.5) if normalize else 0.0),
        std=per_channel(config.get("image_std", 0.5) if normalize else 1.0),
    )


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
