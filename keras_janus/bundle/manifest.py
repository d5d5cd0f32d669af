"""What a bundle says about itself."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from keras_janus.core.activations import Activations
from keras_janus.core.geometry import Geometry
from keras_janus.core.outputs import OutputKind, default_kind
from keras_janus.core.schedule import Schedule, capped, relative_cost
from keras_janus.media.preprocessing import Preprocessing

FORMAT = "keras-janus-bundle"
VERSION = 2
_MAX_COUNT = 2**20


class BundleError(ValueError):
    """A folder that is not a usable bundle."""


@dataclass(frozen=True)
class StoredFile:
    name: str
    sha256: str


@dataclass(frozen=True)
class Variant:
    """A cheaper model that only the edge runs, with its own embedding and input size.

    Its blocks are the model's own, or with `distilled` those of the bundle's distilled files.
    """

    image_shape: tuple[int, ...]
    geometry: Geometry
    distilled: bool = False


@dataclass(frozen=True)
class Manifest:
    """The contents of `manifest.json`.

    `model_hash` covers the architecture, the preprocessing and the float weights, so an int8
    device and a float32 server of one model agree on it. `files` maps a role, such as "edge" or
    "cloud", to a file in the folder. `version` is the oldest that can describe the model.
    """

    model_hash: str
    architecture: dict[str, Any]
    geometry: Geometry
    preprocessing: Preprocessing
    schedule: Schedule
    labels: tuple[str, ...] | None
    num_outputs: int
    quantize: str | None
    files: dict[str, StoredFile]
    output_kind: OutputKind = "softmax"
    variants: dict[str, Variant] = field(default_factory=dict)
    version: int = 1

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.architecture["image_shape"])

    def same_model(self, other: "Manifest") -> bool:
        """Whether what was measured or trained for one holds for the other."""
        keys = ("model_hash", "quantize", "schedule", "output_kind")
        return all(getattr(self, key) == getattr(other, key) for key in keys)

    def geometry_of(self, variant: str | None) -> Geometry:
        return self.variants[variant].geometry if variant else self.geometry

    def cost(self, schedule: Schedule, variant: str | None = None) -> float:
        return relative_cost(schedule, self.geometry_of(variant), self.geometry)

    def frame(self, pixels: np.ndarray, variant: str | None = None) -> Activations:
        """The input of the model or of a variant, from the model's resized 8-bit pixels."""
        shape = self.variants[variant].image_shape if variant else self.image_shape
        return Activations(0, self.preprocessing.normalize_at(pixels, shape[-3:-1]))

    def to_json(self) -> dict[str, Any]:
        data = {"format": FORMAT, "version": self.version, **asdict(self)}
        # A reader of version 1 passes over keys that it does not know, except in the geometry.
        data["geometry"] = {
            key: value
            for key, value in data["geometry"].items()
            if value != getattr(Geometry, key, None)
        }
        return data

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Manifest":
        """Raises a `ValueError` for whatever is wrong with `data`."""
        manifest = msgspec.convert(data, cls)
        msgspec.convert(manifest.architecture.get("image_shape"), tuple[int, ...])
        if len(bytes.fromhex(manifest.model_hash)) != 32:
            raise ValueError(f"Impossible hash: {manifest.model_hash!r}")
        _check_sizes(manifest.image_shape, manifest.geometry)
        for variant in manifest.variants.values():
            _check_sizes(variant.image_shape, variant.geometry)
        labels, outputs = manifest.labels, manifest.num_outputs
        if outputs < 1 or (labels is not None and len(labels) != outputs):
            raise ValueError(f"It has {len(labels or ())} labels for {outputs} outputs")
        kind = data.get("output_kind") or default_kind(manifest.architecture.get("num_classes"))
        schedule = capped(Schedule(**manifest.schedule.get_config()), manifest.geometry)
        return replace(manifest, schedule=schedule, output_kind=kind)


def _check_sizes(shape: tuple[int, ...], geometry: Geometry) -> None:
    if max(geometry.num_layers, geometry.num_tokens) > _MAX_COUNT:
        raise ValueError(f"It has over {_MAX_COUNT} blocks or tokens")
    patches, widths = geometry.num_tokens - geometry.num_special, geometry.mlp_dims
    counts = *shape, *widths, geometry.num_layers, geometry.hidden_dim, patches
    whole = len(shape) in (3, 4) and len(widths) == geometry.num_layers
    if not whole or min(counts) < 1 or geometry.num_special < 0:
        raise ValueError(f"Impossible sizes: images of {shape}, and {geometry}")
