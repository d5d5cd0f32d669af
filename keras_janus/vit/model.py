"""The vision transformer."""

import math
import os
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import keras
import numpy as np

from keras_janus.core.geometry import Geometry
from keras_janus.core.outputs import default_kind
from keras_janus.core.schedule import Schedule, capped
from keras_janus.media.inputs import InputSource, input_batch
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.vit.embedding import PatchEmbedding
from keras_janus.vit.encoder import FeedForward, SelfAttention
from keras_janus.vit.graph import Parts
from keras_janus.vit.head import ClassifierHead

# Stored in every saved ViT. Raise it when a config or weight changes meaning.
FORMAT_VERSION = 1


@keras.saving.register_keras_serializable(package="keras_janus")
class ViT(keras.Model):
    """A vision transformer that outputs logits. The defaults are ViT-B/16's.

    Args:
        image_shape: `(height, width, channels)`, or `(frames, height, width, channels)` for video.
        patch_size: The side of a patch. It must divide the height and the width.
        num_layers: Encoder blocks.
        num_heads: Attention heads. Their number must divide `hidden_dim`.
        hidden_dim: The width of a token.
        mlp_dim: The width inside a block's MLP; by default four times `hidden_dim`. A list
            gives each block its own.
        num_classes: Outputs; by default one for each of `labels`. With neither, the model returns
            its pooled features.
        labels: The classes' names.
        preprocessing: What `preprocess` does, as a dict of `resize`, `interpolation`, `scale`,
            `mean` and `std`. By default a bilinear resize, and pixels scaled to [-1, 1].
        schedule: The tokens to prune. See `prune`.
        pooling: "token", "special" (class and distillation tokens), "mean" (of the patches),
            "token_and_mean" or "mean_of_all".
        head_norm: What the last layer norm acts on: the "tokens", the "pooled" result, or "none".
            By default "pooled" for "mean" pooling, and otherwise "tokens".
        head_norm_epsilon: That norm's epsilon, where it is not `layer_norm_epsilon`.
        pre_logits_dim: The width of a tanh layer between the pooling and the classifier.
        class_token: Whether there is a class token. Without one, `pooling` must be a mean.
        distillation_token: Whether DeiT's second special token follows it.
        layer_scale: Whether each residual branch has a learned per-channel scale.
        proportional_attention: Whether attention weighs a merged token by its size. Models
            pretrained as masked autoencoders do better without.
        activation: "gelu", "gelu_tanh", "quick_gelu", "relu" or "silu".
        layer_norm_epsilon: The epsilon of every layer norm.
        dropout_rate: Dropout on each residual branch.
        tubelet_size: Frames in one patch of a video.
        stem_filters: Filters of the 3x3, stride-2 `MECConv2D` layers of a convolutional stem.

    >>> model = ViT((32, 48, 3), patch_size=8, num_layers=2, num_heads=2, hidden_dim=16,
    ...             labels=["cat", "dog"])
    >>> model.output_shape
    (None, 2)
    """

    def __init__(
        self,
        image_shape: Sequence[int] = (224, 224, 3),
        patch_size: int = 16,
        num_layers: int = 12,
        num_heads: int = 12,
        hidden_dim: int = 768,
        mlp_dim: int | Sequence[int] | None = None,
        num_classes: int | None = None,
        *,
        labels: Sequence[str] | None = None,
        preprocessing: dict[str, Any] | None = None,
        schedule: Schedule | None = None,
        pooling: str = "token",
        head_norm: str | None = None,
        head_norm_epsilon: float | None = None,
        pre_logits_dim: int | None = None,
        class_token: bool = True,
        distillation_token: bool = False,
        layer_scale: bool = False,
        proportional_attention: bool = True,
        activation: str = "gelu",
        layer_norm_epsilon: float = 1e-6,
        dropout_rate: float = 0.0,
        tubelet_size: int = 1,
        stem_filters: Sequence[int] = (),
        dtype: Any = None,
        name: str = "vit",
        trainable: bool = True,
        _parts: Parts | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(labels, str):
            raise ValueError(f"`labels` must be a list of names. Received: labels={labels!r}")
        if labels is not None and num_classes not in (None, len(labels)):
            raise ValueError(
                "`labels` must name each class once. "
                f"Received: {len(labels)} labels, num_classes={num_classes}"
            )
        architecture: dict[str, Any] = {
            "image_shape": list(image_shape),
            "patch_size": patch_size,
            "num_layers": num_layers,
            "num_heads": num_heads,
            "hidden_dim": hidden_dim,
            "mlp_dim": 4 * hidden_dim if mlp_dim is None else mlp_dim,
            "num_classes": (num_classes if labels is None else len(labels)) or None,
            "pooling": pooling,
            "head_norm": head_norm,
            "head_norm_epsilon": head_norm_epsilon,
            "pre_logits_dim": pre_logits_dim,
            "class_token": class_token,
            "distillation_token": distillation_token,
            "layer_scale": layer_scale,
            "proportional_attention": proportional_attention,
            "activation": activation,
            "layer_norm_epsilon": layer_norm_epsilon,
            "dropout_rate": dropout_rate,
            "tubelet_size": tubelet_size,
            "stem_filters": list(stem_filters),
        }
        if isinstance(mlp_dim, Sequence):
            architecture["mlp_dim"] = list(mlp_dim)
        _check(architecture)
        geometry = _geometry(architecture)
        schedule = capped(schedule or Schedule([0] * num_layers), geometry)
        parts = _parts or _make_parts(architecture, geometry.num_special, dtype)
        images = keras.Input(tuple(image_shape), dtype="float32", name="images")
        logits = parts.connect({"images": images}, schedule, 0, geometry.edge_only)["logits"]
        super().__init__(inputs=images, outputs=logits, name=name, **kwargs)
        if not trainable:
            self.trainable = False
        self.geometry = geometry
        self.schedule = schedule
        self.output_kind = default_kind(architecture["num_classes"])
        self.labels = None if labels is None else [str(label) for label in labels]
        halves = (0.5,) * (1 if image_shape[-1] == 1 else 3)
        recipe = {"mean": halves, "std": halves, **(preprocessing or {})}
        self.preprocessing = Preprocessing(**{**recipe, "size": tuple(image_shape[-3:-1])})
        self._architecture_keys = tuple(architecture)
        for key, value in architecture.items():
            setattr(self, key, tuple(value) if isinstance(value, list) else value)

    @classmethod
    def from_preset(cls, preset: str | os.PathLike[str], **overrides: Any) -> "ViT":
        """Loads a pretrained ViT from a Hugging Face id, an `hf://` id or a folder.

        It reads transformers' ViT, DeiT, DINOv2 and VideoMAE, and timm's ViTs, from safetensors.

        `overrides` replace the checkpoint's arguments. With another `image_shape`, the position
        embedding is interpolated. `num_classes` or `labels` gives a new, untrained head, and
        `num_classes=0` none.
        """
        from keras_janus.vit.presets import load_preset

        return load_preset(cls, preset, overrides)

    @classmethod
    def from_keras(
        cls,
        model: keras.Model,
        *,
        labels: Sequence[str] | None = None,
        preprocessing: dict[str, Any] | None = None,
    ) -> "ViT":
        """Copies a KerasHub `ViTImageClassifier`, or a model of KerasCV's ViT layers.

        The copy takes the same input as `model`, and is checked against it. `split`, `prune` and
        `export_bundle` do this themselves; call it to add `labels` or `preprocessing`.
        """
        from keras_janus.vit.ecosystem.conversion import convert

        return convert(cls, model, labels, preprocessing)

    def preprocess(self, images: InputSource | Iterable[InputSource]) -> np.ndarray:
        """Turns paths, encoded bytes, PIL images or uint8 RGB arrays into a float32 batch.

        A video model takes videos, of which it reads the middle clip, or arrays or lists of frames.
        """
        return input_batch(images, self.preprocessing, self.image_shape)

    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            **architecture_of(self),
            "labels": None if self.labels is None else list(self.labels),
            "preprocessing": self.preprocessing.get_config(),
            "schedule": self.schedule.get_config(),
            "dtype": self.get_layer("embedding").dtype_policy.name,
            "name": self.name,
            "trainable": self.trainable,
            "frozen": [layer.name for layer in self.layers if not layer.trainable],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ViT":
        config = dict(config)
        version = config.pop("format_version", FORMAT_VERSION)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"This ViT was saved in format {version}, and this keras_janus reads up to "
                f"{FORMAT_VERSION}. Upgrade keras_janus."
            )
        frozen = config.pop("frozen", [])
        schedule = config.pop("schedule", None)
        model = cls(**config, schedule=schedule and Schedule(**schedule))
        for layer in model.layers:
            layer.trainable = layer.name not in frozen
        return model


def architecture_of(model: ViT) -> dict[str, Any]:
    """The arguments that decide what the model's weights mean."""
    values = {key: getattr(model, key) for key in model._architecture_keys}
    return {k: list(v) if isinstance(v, tuple | list) else v for k, v in values.items()}


def parts_of(model: ViT) -> Parts:
    """The model's weight-holding layers, by role."""
    blocks = range(1, model.num_layers + 1)
    return Parts(
        model.get_layer("embedding"),
        [model.get_layer(f"attention_{block}") for block in blocks],
        [model.get_layer(f"mlp_{block}") for block in blocks],
        model.get_layer("head"),
    )


def _check(a: dict[str, Any]) -> None:
    def require(holds: bool, rule: str, *names: str) -> None:
        if not holds:
            raise ValueError(f"{rule}. Received: " + ", ".join(f"{n}={a[n]!r}" for n in names))

    def positive(value: object) -> bool:
        return isinstance(value, Integral) and int(value) > 0

    for name in ("patch_size", "num_layers", "num_heads", "hidden_dim", "tubelet_size"):
        require(positive(a[name]), f"`{name}` must be a positive integer", name)
    widths = a["mlp_dim"] if isinstance(a["mlp_dim"], list) else [a["mlp_dim"]] * a["num_layers"]
    require(
        len(widths) == a["num_layers"] and all(map(positive, widths)),
        "`mlp_dim` must be a positive integer, or a list with one for each block",
        "mlp_dim",
    )
    for name in ("num_classes", "pre_logits_dim"):
        require(a[name] is None or positive(a[name]), f"`{name}` must be positive", name)
    shape = a["image_shape"]
    require(
        len(shape) in (3, 4) and all(map(positive, shape)),
        "`image_shape` must be (height, width, channels) or (frames, height, width, channels)",
        "image_shape",
    )
    require(
        all(side % a["patch_size"] == 0 for side in shape[-3:-1]),
        "`patch_size` must divide the height and the width",
        "image_shape",
        "patch_size",
    )
    require(
        math.prod(shape[:-3]) % a["tubelet_size"] == 0,
        "`tubelet_size` must divide the number of frames",
        "image_shape",
        "tubelet_size",
    )
    require(
        a["hidden_dim"] % a["num_heads"] == 0,
        "`num_heads` must divide `hidden_dim`",
        "hidden_dim",
        "num_heads",
    )
    require(
        a["patch_size"] % 2 ** len(a["stem_filters"]) == 0,
        "Each stem layer halves the image, so 2 ** len(stem_filters) must divide `patch_size`",
        "patch_size",
        "stem_filters",
    )
    require(
        a["class_token"] or not a["distillation_token"],
        "A distillation token needs a class token",
        "class_token",
        "distillation_token",
    )


def _geometry(a: dict[str, Any]) -> Geometry:
    special = int(a["class_token"]) + int(a["distillation_token"])
    patches = math.prod(a["image_shape"][:-1]) // (a["tubelet_size"] * a["patch_size"] ** 2)
    pools_patches = a["pooling"] in ("mean", "token_and_mean", "mean_of_all")
    return Geometry(
        a["num_layers"], patches + special, special, a["hidden_dim"], a["mlp_dim"], pools_patches
    )


def _make_parts(a: dict[str, Any], special: int, dtype: Any) -> Parts:
    common = {"epsilon": a["layer_norm_epsilon"], "dtype": dtype}
    head_epsilon = a["head_norm_epsilon"] or a["layer_norm_epsilon"]
    head = (a["pooling"], special, head_epsilon, a["head_norm"], a["pre_logits_dim"])
    branch = {**common, "layer_scale": a["layer_scale"], "dropout": a["dropout_rate"]}
    attention = (a["num_heads"], a["class_token"], a["proportional_attention"])
    embedding = (a["patch_size"], a["hidden_dim"], special, a["tubelet_size"], a["stem_filters"])
    blocks, widths = range(1, a["num_layers"] + 1), _geometry(a).mlp_dims
    return Parts(
        PatchEmbedding(*embedding, dtype=dtype, name="embedding"),
        [SelfAttention(*attention, **branch, name=f"attention_{block}") for block in blocks],
        [FeedForward(widths[b - 1], a["activation"], **branch, name=f"mlp_{b}") for b in blocks],
        ClassifierHead(a["num_classes"], *head, dtype=dtype, name="head"),
    )
