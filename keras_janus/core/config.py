"""What decides the meaning of a ViT's weights."""

import math
import sys
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Annotated, Any

import msgspec

from keras_janus.core.checks import frozen
from keras_janus.core.geometry import Geometry

ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "relu", "silu")
PRE_LOGITS_ACTIVATIONS = ("tanh", "linear", *ACTIVATIONS)
HEAD_NORMS = ("tokens", "pooled", "none")
POOLINGS = (
    *("token", "special", "token_and_mean"),
    *("mean", "mean_of_all", "attention", "first_patch", "flatten"),
)
_NEED_A_CLASS_TOKEN = POOLINGS[:3]
# From this field on, `to_json` leaves defaults out. A new field goes at the end.
_FIRST_OPTIONAL = "num_registers"

Count = Annotated[int, msgspec.Meta(gt=0)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]


@dataclass(frozen=True)
class ViTConfig:
    """A ViT's architecture. `ViT` describes each field.

    >>> ViTConfig(image_shape=(32, 32, 3), num_registers=4).geometry.num_tokens
    9
    """

    image_shape: tuple[Count, ...] = (224, 224, 3)
    patch_size: Count = 16
    num_layers: Count = 12
    num_heads: Count = 12
    hidden_dim: Count = 768
    mlp_dim: Count | tuple[Count, ...] = 3072
    num_classes: Count | None = None
    pooling: str = "token"
    head_norm: str | None = None
    head_norm_epsilon: Amount | None = None
    pre_logits_dim: Count | tuple[Count, ...] | None = None
    class_token: bool = True
    distillation_token: bool = False
    layer_scale: bool = False
    proportional_attention: bool = True
    activation: str = "gelu"
    layer_norm_epsilon: Amount = 1e-6
    dropout_rate: Amount = 0.0
    tubelet_size: Count = 1
    stem_filters: tuple[Count, ...] = ()

    num_registers: Annotated[int, msgspec.Meta(ge=0)] = 0
    rotary_base: Amount | None = None
    resize_to: tuple[Count, Count] | None = None
    crop_to_patches: bool = False
    embedding_norm: bool = False
    head_dim: Count | None = None
    gated_mlp: bool = False
    mlp_output_activation: bool = False
    pooling_mlp_dim: Count | None = None
    pre_logits_activation: str = "tanh"
    normalize_features: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, value := frozen(getattr(self, field.name)))
            try:
                if field.type is not bool:  # Checkpoints also write 0, 1 and null.
                    msgspec.convert(value, field.type)
            except msgspec.ValidationError as error:
                self._require(False, f"`{field.name}` is invalid. {error}", field.name)
        self._check_sizes()
        self._check_choices()

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of patches in a frame."""
        height, width = self.resize_to or self.image_shape[-3:-1]
        return height // self.patch_size, width // self.patch_size

    @property
    def num_learned_tokens(self) -> int:
        """The class, distillation and register tokens, which come first in that order."""
        return int(self.class_token) + int(self.distillation_token) + self.num_registers

    @property
    def geometry(self) -> Geometry:
        steps = math.prod(self.image_shape[:-3]) // self.tubelet_size
        special = self.num_learned_tokens
        tokens = special + steps * math.prod(self.grid)
        # A patch that the head reads by its place is kept like a special token. Where that is
        # every patch, the one left over has no partner to merge with, and is never dropped.
        kept = {"first_patch": special + 1, "flatten": tokens - 1}.get(self.pooling, special)
        pools_patches = self.pooling not in ("token", "special", "first_patch")
        widths = self.hidden_dim, self.mlp_dim
        traits = pools_patches, self.gated_mlp, self.rotary_base is not None
        return Geometry(self.num_layers, tokens, kept, *widths, *traits)

    def to_json(self) -> dict[str, Any]:
        """JSON data from which `ViTConfig(**data)` rebuilds this.

        A bundle's model hash covers it, so the optional fields are left out at their
        defaults, and numbers keep their type: a model then has one hash in every release.
        """
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in asdict(self).items()
            if _OPTIONAL.get(name, MISSING) != value
        }

    def _require(self, holds: object, rule: str, *names: str) -> None:
        if not holds:
            values = (getattr(self, name) for name in names)
            shown = (list(value) if isinstance(value, tuple) else value for value in values)
            received = ", ".join(f"{n}={value!r}" for n, value in zip(names, shown, strict=True))
            raise ValueError(f"{rule}. Received: {received}")

    def _check_sizes(self) -> None:
        shape = self.image_shape
        self._require(
            len(shape) in (3, 4),
            "`image_shape` must be (height, width, channels) or (frames, height, width, channels)",
            "image_shape",
        )
        self._require(
            isinstance(self.mlp_dim, int) or len(self.mlp_dim) == self.num_layers,
            "`mlp_dim` must be one width, or a list with one for each block",
            "mlp_dim",
        )
        self._require(
            self.hidden_dim % self.num_heads == 0
            or (self.head_dim and self.pooling != "attention"),
            "`num_heads` must divide `hidden_dim`",
            *("hidden_dim", "num_heads"),
        )
        whole = all(side % self.patch_size == 0 for side in self.resize_to or shape[-3:-1])
        self._require(
            whole or (self.crop_to_patches and all(self.grid)),
            "`patch_size` must divide the height and the width",
            *("resize_to" if self.resize_to else "image_shape", "patch_size"),
        )
        self._require(
            math.prod(shape[:-3]) % self.tubelet_size == 0,
            "`tubelet_size` must divide the number of frames",
            *("image_shape", "tubelet_size"),
        )
        self._require(
            self.patch_size % 2 ** len(self.stem_filters) == 0,
            "Each stem layer halves the image, so 2 ** len(stem_filters) must divide `patch_size`",
            *("patch_size", "stem_filters"),
        )
        head_dim = self.head_dim or self.hidden_dim // self.num_heads
        self._require(
            self.rotary_base is None or (self.rotary_base and len(shape) == 3 and not head_dim % 4),
            "Rotary positions need a positive base, an image, and heads whose width 4 divides",
            *("rotary_base", "image_shape", "hidden_dim", "num_heads"),
        )

    def _check_choices(self) -> None:
        for name, choices in (
            ("activation", ACTIVATIONS),
            ("pre_logits_activation", PRE_LOGITS_ACTIVATIONS),
            ("pooling", POOLINGS),
            ("head_norm", (*HEAD_NORMS, None)),
        ):
            self._require(
                getattr(self, name) in choices, f"`{name}` must be one of {choices}", name
            )
        self._require(
            self.class_token or self.pooling not in _NEED_A_CLASS_TOKEN,
            "Without a class token, `pooling` must read the patches, as a mean does",
            *("class_token", "pooling"),
        )
        self._require(
            self.class_token or not self.distillation_token,
            "A distillation token needs a class token",
            *("class_token", "distillation_token"),
        )


FIELDS = tuple(field.name for field in fields(ViTConfig))
_OPTIONAL = {f.name: f.default for f in fields(ViTConfig)[FIELDS.index(_FIRST_OPTIONAL) :]}


def count_classes(labels: Sequence[str] | None, num_classes: int | None) -> int | None:
    """The number of classes that these two arguments mean."""
    if isinstance(labels, str):
        raise ValueError(f"`labels` must be a list of names. Received: labels={labels!r}")
    if labels is not None and num_classes not in (None, len(labels)):
        raise ValueError(
            "`labels` must name each class once. "
            f"Received: {len(labels)} labels, num_classes={num_classes}"
        )
    return (num_classes if labels is None else len(labels)) or None
