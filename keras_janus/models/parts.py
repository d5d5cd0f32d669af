"""The layers that hold a ViT's weights, and wiring them into a whole model or a part of one."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from keras_janus.core.config import ViTConfig
from keras_janus.core.schedule import Schedule
from keras_janus.media.inputs import InputSource, input_batch
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.head import ClassifierHead
from keras_janus.models.layers import FeedForward, PatchEmbedding, SelfAttention, Tensor
from keras_janus.models.token_pruning import TokenPruning

State = dict[str, Tensor]

# Noise and augmentation overshoot the range of preprocessed images, but not by this factor.
_RAW_PIXEL_FACTOR = 10


@dataclass(frozen=True)
class Parts:
    """The layers that hold a ViT's weights. Pruned and split models share them."""

    embedding: PatchEmbedding
    attentions: Sequence[SelfAttention]
    mlps: Sequence[FeedForward]
    head: ClassifierHead

    @property
    def layers(self) -> list[keras.layers.Layer]:
        return [self.embedding, *self.attentions, *self.mlps, self.head]

    def connect(self, state: State, schedule: Schedule, start: int, stop: int) -> State:
        """Carries what crosses split point `start` to what crosses split point `stop`."""
        if start == stop:
            return state
        names = ("tokens", "sizes", "positions")[: 3 if self.embedding.rotary else 2]
        inputs = self.embedding(state["images"]) if start == 0 else [state[n] for n in names]
        tokens, sizes, *positions = inputs
        for block in range(start, min(stop, len(self.mlps))):
            placed = {"positions": positions[0]} if positions else {}
            tokens, keys, importance = self.attentions[block](tokens, sizes, **placed)
            if schedule.merge[block] or schedule.drop[block]:
                pruning = TokenPruning(
                    schedule.merge[block],
                    schedule.drop[block],
                    self.head.num_special,
                    schedule.method,
                    name=f"pruning_{block + 1}",
                )
                tokens, sizes, *positions = pruning(tokens, sizes, keys, importance, **placed)
            tokens = self.mlps[block](tokens)
        if stop > len(self.mlps):
            return {"logits": self.head(tokens, sizes)}
        return dict(zip(names, (tokens, sizes, *positions), strict=True))


def make_parts(config: ViTConfig, dtype: Any = None) -> Parts:
    """New layers, which get their weights when they are first connected."""
    embedding = PatchEmbedding(
        config.patch_size,
        config.hidden_dim,
        config.num_learned_tokens,
        config.tubelet_size,
        config.stem_filters,
        rotary=config.rotary_base is not None,
        resize_to=config.resize_to,
        norm_epsilon=config.layer_norm_epsilon if config.embedding_norm else None,
        dtype=dtype,
        name="embedding",
    )
    branch = {
        "epsilon": config.layer_norm_epsilon,
        "layer_scale": config.layer_scale,
        "dropout": config.dropout_rate,
        "dtype": dtype,
    }
    attentions = [
        SelfAttention(
            config.num_heads,
            config.class_token,
            config.proportional_attention,
            key_dim=config.head_dim,
            rotary_base=config.rotary_base,
            name=f"attention_{block}",
            **branch,
        )
        for block in range(1, config.num_layers + 1)
    ]
    mlps = [
        FeedForward(
            width,
            config.activation,
            gated=config.gated_mlp,
            output_activation=config.mlp_output_activation,
            name=f"mlp_{block}",
            **branch,
        )
        for block, width in enumerate(config.geometry.mlp_dims, 1)
    ]
    pool = {
        "num_heads": config.num_heads,
        "mlp_dim": config.pooling_mlp_dim or 4 * config.hidden_dim,
        "activation": config.activation,
    }
    head = ClassifierHead(
        config.num_classes,
        config.pooling,
        config.geometry.num_special,
        config.head_norm_epsilon or config.layer_norm_epsilon,
        config.head_norm,
        config.pre_logits_dim,
        pre_logits_activation=config.pre_logits_activation,
        normalize=config.normalize_features,
        pool_arguments=pool if config.pooling == "attention" else None,
        dtype=dtype,
        name="head",
    )
    return Parts(embedding, attentions, mlps, head)


def parts_of(model: keras.Model) -> Parts:
    """A ViT's weight-holding layers, by role."""
    blocks = range(1, model.num_layers + 1)
    return Parts(
        model.get_layer("embedding"),
        [model.get_layer(f"attention_{block}") for block in blocks],
        [model.get_layer(f"mlp_{block}") for block in blocks],
        model.get_layer("head"),
    )


def named_weights(layers: Parts | Sequence[keras.layers.Layer]) -> dict[str, keras.Variable]:
    """The layers' weights under names such as `attention_1/qkv/kernel`."""
    return {
        f"{layer.name}/" + f"/{weight.path}".rpartition(f"/{layer.name}/")[2]: weight
        for layer in (layers.layers if isinstance(layers, Parts) else layers)
        for weight in layer.weights
    }


class UnknownPreprocessingError(ValueError, AttributeError):
    """A converted model does not show its scaling. `hasattr` takes this for a missing attribute."""

    def __str__(self) -> str:
        return (
            "This Keras model does not say how its pixels are scaled, so give `preprocessing` as "
            "in its training: `keras-janus export --preprocessing NAME`, or "
            "`ViT.from_keras(model, preprocessing={'mean': [...], 'std': [...]})` for pixels from "
            "0 to 1. Received: preprocessing=None"
        )


@keras.saving.register_keras_serializable(package="keras_janus")
class ViTHalf(keras.Model):
    """The edge or the cloud of `split`: a functional model that knows its inputs and outputs.

    Attributes:
        preprocessing: What `preprocess` does. None if the model was converted and does not say.
        labels: The whole model's, as are `output_kind` and `image_shape`.
    """

    preprocessing: Preprocessing | None = None
    labels: list[str] | None = None
    output_kind: str | None = None
    image_shape: tuple[int, ...] = ()

    def described(
        self,
        preprocessing: Preprocessing | None,
        labels: Sequence[str] | None,
        output_kind: str | None,
        image_shape: Sequence[int],
    ) -> "ViTHalf":
        """Sets the attributes. Keras rebuilds a functional model only if `__init__` is its own."""
        self.preprocessing = preprocessing
        self.image_shape = tuple(image_shape)
        self.labels = list(labels) if labels else None
        self.output_kind = output_kind
        return self

    def preprocess(self, images: InputSource | Iterable[InputSource]) -> np.ndarray:
        """Turns paths, encoded bytes, PIL images or uint8 RGB arrays into the edge's input."""
        if self.preprocessing is None:
            raise UnknownPreprocessingError
        return input_batch(images, self.preprocessing, self.image_shape)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._refuse_raw_pixels(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        self._refuse_raw_pixels(x)
        return super().predict(x, *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        self._refuse_raw_pixels(x)
        return super().predict_on_batch(x)

    def _refuse_raw_pixels(self, inputs: Any) -> None:
        """Raises for images that are plainly not preprocessed, where their values are at hand."""
        images, values = keras.tree.flatten(inputs)[0], np.empty(0)
        if self.preprocessing is None or self.inputs[0].name != "images":
            return
        if isinstance(images, np.ndarray) or keras.ops.is_tensor(images):
            with contextlib.suppress(NotImplementedError, TypeError):  # Traced by TensorFlow, JAX.
                values = np.asarray(images)
        scale, mean, std = self.preprocessing.scale, self.preprocessing.mean, self.preprocessing.std
        ends = (np.array([[0], [255]]) * scale - mean) / std
        limit = _RAW_PIXEL_FACTOR * np.abs(ends).max()
        if values.size and limit < 255 and (values.dtype == np.uint8 or values.max() > limit):
            raise ValueError(
                f"This model takes images from {ends.min():.3g} to {ends.max():.3g}, as its "
                "`preprocess` gives them. If it was trained on others, make the `ViT` with their "
                f"`preprocessing`. Received: {values.dtype} pixels up to {values.max():.3g}"
            )

    def get_config(self) -> dict[str, Any]:
        whole = {
            "preprocessing": self.preprocessing and self.preprocessing.get_config(),
            "labels": self.labels and list(self.labels),
            "output_kind": self.output_kind,
            "image_shape": list(self.image_shape),
        }
        return {**super().get_config(), "whole": whole}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "ViTHalf":
        config = dict(config)
        whole = dict(config.pop("whole"))
        stored = whole.pop("preprocessing")
        half = super().from_config(config, custom_objects)
        return half.described(stored and Preprocessing(**stored), **whole)
