"""The vision transformer."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import keras
import msgspec
import numpy as np

from keras_janus.core.checks import is_integer
from keras_janus.core.config import FIELDS, ViTConfig, count_classes
from keras_janus.core.photo_record import ClassFeatures, PhotoRecord
from keras_janus.core.schedule import Schedule, capped
from keras_janus.core.task import TASKS, OutputKind, default_kind
from keras_janus.media.inputs import InputSource, input_batch
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.conversion import convert
from keras_janus.models.parts import Parts, UnknownPreprocessingError, make_parts, parts_of
from keras_janus.models.presets import ARGUMENTS, load_preset, refuse_unknown

FORMAT_VERSION = 2
# Assets of the `.keras` file. Their names hold their versions.
_RECORD_FILE, _FEATURES_FILE = "photo-record-1.json", "class-features-1.npz"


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
            `mean` and `std`. By default a bilinear resize, and pixels scaled to [-1, 1]. With
            "unknown", the model runs, prunes and splits, but refuses what starts from a photo.
        schedule: The tokens to prune. See `prune`.
        output_kind: What the outputs mean: logits for a "softmax" over the classes, logits for a
            "sigmoid" of each, or an "embedding", which is used as it is. By default the number
            of classes decides: several, one, or none.
        pooling: "token", "special" (all special tokens), "mean" (of the patches),
            "token_and_mean", "mean_of_all", "attention" (a learned probe, then an MLP of width
            `pooling_mlp_dim`), "first_patch", or "flatten", which rules out pruning.
        head_norm: What the last layer norm acts on: the "tokens", the "pooled" result, or "none".
            By default "pooled" for "mean" pooling, and otherwise "tokens".
        head_norm_epsilon: That norm's epsilon, where it is not `layer_norm_epsilon`.
        pre_logits_dim: The width of a dense layer before the classifier, or a list of widths.
        pre_logits_activation: Those layers' activation: "tanh", "linear", or as `activation`.
        normalize_features: Whether what the classifier reads is scaled to length 1.
        class_token: Whether there is a class token. Without one, `pooling` reads the patches.
        distillation_token: Whether DeiT's second special token follows it.
        num_registers: Further special tokens, after those.
        rotary_base: With this, attention rotates queries and keys by each token's place, as in
            DINOv3, and there is no position embedding.
        resize_to: `(height, width)` to which the model itself resizes its input, bilinearly.
        crop_to_patches: Whether pixels past the last whole patch are ignored, and not refused.
        embedding_norm: Whether a layer norm comes before the first block, as in CLIP.
        head_dim: The width of an attention head, where it is not `hidden_dim / num_heads`.
        gated_mlp: Whether the MLP's activation is a gate; with "silu", that is SwiGLU.
        mlp_output_activation: Whether the activation also follows the MLP's second layer.
        layer_scale: Whether each residual branch has a learned per-channel scale.
        proportional_attention: Whether attention weighs a merged token by its size. Models
            pretrained as masked autoencoders do better without.
        activation: "gelu", "gelu_tanh", "quick_gelu", "relu" or "silu".
        layer_norm_epsilon: The epsilon of every layer norm.
        dropout_rate: Dropout on each residual branch.
        tubelet_size: Frames in one patch of a video.
        stem_filters: Filters of the 3x3, stride-2 `MECConv2D` layers of a convolutional stem.

    Attributes:
        photo_record: Which photos `finetune` and `distill` trained it on and held out, or None.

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
        preprocessing: dict[str, Any] | Literal["unknown"] | None = None,
        schedule: Schedule | None = None,
        pooling: str = "token",
        head_norm: str | None = None,
        head_norm_epsilon: float | None = None,
        pre_logits_dim: int | Sequence[int] | None = None,
        class_token: bool = True,
        distillation_token: bool = False,
        layer_scale: bool = False,
        proportional_attention: bool = True,
        activation: str = "gelu",
        layer_norm_epsilon: float = 1e-6,
        dropout_rate: float = 0.0,
        tubelet_size: int = 1,
        stem_filters: Sequence[int] = (),
        output_kind: OutputKind | None = None,
        num_registers: int = 0,
        rotary_base: float | None = None,
        resize_to: Sequence[int] | None = None,
        crop_to_patches: bool = False,
        embedding_norm: bool = False,
        head_dim: int | None = None,
        gated_mlp: bool = False,
        mlp_output_activation: bool = False,
        pooling_mlp_dim: int | None = None,
        pre_logits_activation: str = "tanh",
        normalize_features: bool = False,
        dtype: Any = None,
        name: str = "vit",
        trainable: bool = True,
        _parts: Parts | None = None,
        **kwargs: Any,
    ) -> None:
        refuse_unknown("ViT", kwargs, ARGUMENTS)
        given = {name: value for name, value in locals().items() if name in FIELDS}
        given["num_classes"] = count_classes(labels, num_classes)
        if mlp_dim is None and is_integer(hidden_dim):
            given["mlp_dim"] = 4 * int(hidden_dim)
        given |= {
            n: tuple(given[n]) for n in ("image_shape", "stem_filters") if np.iterable(given[n])
        }
        config = ViTConfig(**given)
        geometry, shape = config.geometry, config.image_shape
        output_kind = _checked_kind(output_kind, config.num_classes)
        schedule = capped(schedule or Schedule([0] * config.num_layers), geometry)
        parts = _parts or make_parts(config, dtype)
        images = keras.Input(shape, dtype="float32", name="images")
        logits = parts.connect({"images": images}, schedule, 0, geometry.edge_only)["logits"]
        super().__init__(inputs=images, outputs=logits, name=name)
        if not trainable:
            self.trainable = False
        self.config = config
        self.geometry = geometry
        self.schedule = schedule
        self.output_kind = output_kind
        self.photo_record: PhotoRecord | None = None
        self._class_features: ClassFeatures | None = None
        self.labels = None if labels is None else [str(label) for label in labels]
        self._preprocessing = _preprocessing_for(shape, preprocessing or {})
        for field in FIELDS:
            setattr(self, field, getattr(config, field))

    @property
    def preprocessing(self) -> Preprocessing:
        """How photos become this model's input. It raises rather than guess."""
        if self._preprocessing is None:
            raise UnknownPreprocessingError
        return self._preprocessing

    @preprocessing.setter
    def preprocessing(self, value: Preprocessing) -> None:
        self._preprocessing = value

    @classmethod
    def from_preset(
        cls,
        preset: str | os.PathLike[str],
        *,
        prompts: Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        **overrides: Any,
    ) -> "ViT":
        """Loads a pretrained ViT from a Hugging Face id, an `hf://` id or a folder.

        It reads transformers' ViT, DeiT, DINOv2, DINOv3, SigLIP, CLIP and VideoMAE, and timm's
        ViTs, from safetensors.

        Args:
            preset: The id or the folder.
            prompts: Makes SigLIP or CLIP a classifier with no training: a text for each class, or
                `{label: text or texts}`. It needs the extra `text`.
            revision: The hub's branch, tag or commit.
            token: The hub's access token, for a private or gated model.
            cache_dir: Where downloads are kept.
            overrides: Arguments of `ViT` that replace the checkpoint's. With another
                `image_shape`, the position embedding is interpolated. `num_classes` or `labels`
                gives a new, untrained head, and `num_classes=0` none.

        >>> model = ViT.from_preset("facebook/dinov2-small", num_classes=0)
        >>> model.output_kind
        'embedding'
        """
        hub = {"revision": revision, "token": token, "cache_dir": cache_dir}
        return load_preset(cls, preset, hub, prompts, overrides)

    @classmethod
    def from_keras(
        cls,
        model: keras.Model,
        *,
        labels: Sequence[str] | None = None,
        preprocessing: dict[str, Any] | None = None,
        output_kind: OutputKind | None = None,
    ) -> "ViT":
        """Copies a ViT of stock Keras layers, of KerasCV's layers, or from KerasHub.

        The copy takes the same input as `model`, and is checked against it. `split`, `prune` and
        `export_bundle` do this themselves; call it to add `labels` or `preprocessing`, or an
        `output_kind` that neither the model's last activation nor its loss shows. Unless the model
        scales its pixels itself, `preprocess` and exports need `preprocessing`'s `mean` and `std`.
        Given a `ViT`, it returns one with these arguments and the same weights.

        >>> from keras import layers
        >>> images = keras.Input((8, 8, 3))
        >>> x = layers.Conv2D(8, 4, strides=4)(layers.Rescaling(1 / 255)(images))
        >>> x = layers.Reshape((4, 8))(x)
        >>> y = layers.LayerNormalization()(x)
        >>> x = x + layers.MultiHeadAttention(2, 4)(y, y)
        >>> x = x + layers.Dense(8)(layers.Dense(16, "gelu")(layers.LayerNormalization()(x)))
        >>> classifier = keras.Model(images, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))
        >>> ViT.from_keras(classifier, labels=["cat", "dog"]).num_layers
        1
        """
        if not isinstance(preprocessing, dict | None):
            raise ValueError(
                "`preprocessing` must be a dict, such as {'mean': [0.5] * 3, 'std': [0.5] * 3} for "
                f"-1 to 1. Received: preprocessing={preprocessing!r}"
            )
        vit = model if isinstance(model, ViT) else convert(cls, model)
        own = vit._preprocessing.get_config() if vit._preprocessing else {}
        stated = own | (preprocessing or {})
        return rebuilt(
            vit,
            parts_of(vit),
            labels=vit.labels if labels is None else labels,
            num_classes=vit.num_classes or 0,  # With None, `labels` would decide it.
            preprocessing=stated if {"mean", "std"} <= stated.keys() else "unknown",
            output_kind=output_kind or vit.output_kind,
        )

    def preprocess(self, images: InputSource | Iterable[InputSource]) -> np.ndarray:
        """Turns paths, encoded bytes, PIL images or uint8 RGB arrays into a float32 batch.

        A video model takes videos, of which it reads the middle clip, or arrays or lists of frames.
        """
        return input_batch(images, self.preprocessing, self.image_shape)

    def save_assets(self, dir_path: str) -> None:
        if self.photo_record:
            stored = msgspec.json.encode(self.photo_record, order="deterministic")
            Path(dir_path, _RECORD_FILE).write_bytes(stored)
        if self._class_features:
            np.savez(Path(dir_path, _FEATURES_FILE), **vars(self._class_features))

    def load_assets(self, dir_path: str | None) -> None:
        if dir_path and (path := Path(dir_path, _RECORD_FILE)).is_file():
            self.photo_record = msgspec.json.decode(path.read_bytes(), type=PhotoRecord)
        if dir_path and (path := Path(dir_path, _FEATURES_FILE)).is_file():
            with np.load(path, allow_pickle=False) as arrays:
                stored: dict[str, Any] = dict(arrays) | {"model_hash": str(arrays["model_hash"])}
            self._class_features = ClassFeatures(**stored)

    def get_config(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            **_arguments(self),
            "schedule": self.schedule.get_config(),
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
    return model.config.to_json()


def rebuilt(model: ViT, parts: Parts, **changes: Any) -> ViT:
    """A ViT of these layers, with `model`'s arguments but for `changes`."""
    vit = ViT(**_arguments(model) | changes, _parts=parts)
    vit.photo_record, vit._class_features = model.photo_record, model._class_features
    return vit


def _arguments(model: ViT) -> dict[str, Any]:
    return {
        **architecture_of(model),
        "schedule": model.schedule,
        "labels": None if model.labels is None else list(model.labels),
        "output_kind": model.output_kind,
        "preprocessing": model._preprocessing.get_config() if model._preprocessing else "unknown",
        "dtype": model.get_layer("embedding").dtype_policy.name,
        "name": model.name,
    }


def _preprocessing_for(shape: tuple[int, ...], given: Any) -> Preprocessing | None:
    if given == "unknown":
        return None
    halves = (0.5,) * (1 if shape[-1] == 1 else 3)
    fields = {"mean": halves, "std": halves, **given, "size": shape[-3:-1]}
    return Preprocessing(**fields)


def _checked_kind(kind: OutputKind | None, num_classes: int | None) -> OutputKind:
    # Each kind needs one class fewer than the one before it.
    possible = tuple(TASKS)[tuple(TASKS).index(default_kind(num_classes)) :]
    if kind not in (None, *possible):
        raise ValueError(
            f"`output_kind` must be one of {possible} for a model of {num_classes or 'no'} "
            f"classes. Received: output_kind={kind!r}"
        )
    return kind or possible[0]
