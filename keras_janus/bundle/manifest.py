"""What a bundle says about itself."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import msgspec

from keras_janus.core.geometry import Geometry
from keras_janus.core.network import Network, Origin
from keras_janus.core.priors import family_of
from keras_janus.core.schedule import Schedule, capped
from keras_janus.core.task import TASKS, OutputKind, Task, default_kind
from keras_janus.media.preprocessing import Preprocessing

FORMAT = "keras-janus-bundle"
VERSION = 3
LESSONS_ROLE = "lessons"
_NETWORKS_AND_LESSONS_VERSION = 3
_MAX_COUNT = 2**20


class BundleError(ValueError):
    """A folder that is not a usable bundle."""


@dataclass(frozen=True)
class StoredFile:
    name: str
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """The contents of `manifest.json`. The first of `networks` is the exported model.

    `model_hash` covers its architecture, preprocessing and float weights, so an int8 device and a
    float32 server of one model agree on it. `files` maps a role, such as "edge" or "cloud", to a
    file in the folder. `model_version` is the oldest that can describe the exported model.
    """

    model_hash: str
    architecture: dict[str, Any]
    networks: tuple[Network, ...]
    labels: tuple[str, ...] | None
    num_outputs: int
    quantize: str | None
    files: dict[str, StoredFile]
    output_kind: OutputKind = "softmax"
    model_version: int = 1

    @property
    def model(self) -> Network:
        return self.networks[0]

    @property
    def geometry(self) -> Geometry:
        return self.model.exported

    @property
    def preprocessing(self) -> Preprocessing:
        return self.model.preprocessing

    @property
    def schedule(self) -> Schedule:
        return self.model.schedule

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.model.image_shape

    @functools.cached_property
    def recipes(self) -> frozenset[Preprocessing]:
        return frozenset(network.preprocessing for network in self.networks)

    @functools.cached_property
    def min_side(self) -> int:
        """The smallest size at which a large JPEG may be decoded for every network."""
        return max(recipe.min_side for recipe in self.recipes)

    @property
    def takes_video(self) -> bool:
        return len(self.image_shape) == 4

    @property
    def task(self) -> Task:
        return TASKS[self.output_kind]

    @property
    def version(self) -> int:
        """The oldest that holds the bundle, so that no old device misses a network or a lesson."""
        newer = LESSONS_ROLE in self.files or any(x.is_separate for x in self.networks)
        return _NETWORKS_AND_LESSONS_VERSION if newer else self.model_version

    @property
    def taught_kind(self) -> OutputKind:
        """What a client's answers are: lessons make a classifier of an embedding model."""
        return (
            "softmax"
            if LESSONS_ROLE in self.files and not self.task.has_classes
            else self.output_kind
        )

    def can_learn(self, network: Network) -> bool:
        """Whether a lesson can be weighed against the classes that the network has already."""
        roles = self.model.classes_role, network.classes_role
        return not self.task.has_classes or all(role in self.files for role in roles)

    def same_model(self, other: "Manifest") -> bool:
        """Whether what was measured or trained for one holds for the other."""
        keys = ("model_hash", "quantize", "schedule", "output_kind")
        return all(getattr(self, key) == getattr(other, key) for key in keys)

    def check_can_hold_others(self) -> None:
        """Raises unless a separate network can go before the exported model."""
        if self.takes_video or not self.task.has_classes:
            kind = "a video model" if self.takes_video else "an embedding model"
            hint = ". `teach --copy-to` and `finetune` make a classifier of its lessons"
            raise ValueError(
                f"Another network can only go before a classifier of images. Received: {kind}"
                + hint * (LESSONS_ROLE in self.files)
            )

    def files_of(self, network: Network) -> dict[str, StoredFile]:
        """All that is stored for a network with its own weights, by role."""
        runtimes = network.role, f"{network.role}-onnx", f"{network.role}-onnx-weights"
        roles = *runtimes, network.keras_role, network.photos_role, network.classes_role
        return {role: self.files[role] for role in roles if role in self.files}

    def without(self, unwanted: Callable[[Network], bool]) -> "Manifest":
        """Drops networks that have their own weights, with the files that no other one needs."""
        kept = tuple(x for x in self.networks if not (x.has_own_weights and unwanted(x)))
        needed = {role for network in kept for role in self.files_of(network)}
        gone = {role for x in self.networks for role in self.files_of(x)} - needed
        files = {role: file for role, file in self.files.items() if role not in gone}
        return replace(self, networks=kept, files=files)

    def plus(self, networks: Iterable[Network], files: dict[str, StoredFile]) -> "Manifest":
        return replace(self, networks=(*self.networks, *networks), files=self.files | files)

    def to_json(self) -> dict[str, Any]:
        variants = [x for x in self.networks[1:] if not x.is_separate]
        stored = _Stored(
            self.model_hash,
            self.architecture,
            self.geometry,
            self.preprocessing,
            self.schedule,
            self.labels,
            self.num_outputs,
            self.quantize,
            self.files,
            self.output_kind,
            {
                str(x): _Variant(x.image_shape, x.geometry, x.has_own_weights, x.schedule)
                for x in variants
                if x.geometry
            },
            self.version,
            {str(x): _Separate.of(x) for x in self.networks if x.is_separate},
            self.model_version,
        )
        data = {"format": FORMAT, "version": self.version, **asdict(stored)}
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
        stored = msgspec.convert(data, _Stored)
        if len(bytes.fromhex(stored.model_hash)) != 32:
            raise ValueError(f"Impossible hash: {stored.model_hash!r}")
        labels, outputs = stored.labels, stored.num_outputs
        if outputs < 1 or (labels is not None and len(labels) != outputs):
            raise ValueError(f"It has {len(labels or ())} labels for {outputs} outputs")
        return cls(
            stored.model_hash,
            stored.architecture,
            tuple(map(_checked, _networks(stored))),
            labels,
            outputs,
            stored.quantize,
            stored.files,
            stored.output_kind or default_kind(stored.architecture.get("num_classes")),
            stored.model_version or stored.version,
        )


def kind_of_role(role: str) -> str:
    return role.partition("-")[0]


def is_cloud_role(role: str) -> bool:
    """Whether a file of this role holds Keras weights, which a device copy leaves out."""
    return kind_of_role(role) in ("cloud", "keras")


@dataclass(frozen=True)
class _Variant:
    image_shape: tuple[int, ...]
    geometry: Geometry
    distilled: bool = False
    schedule: Schedule | None = None


@dataclass(frozen=True)
class _Separate:
    origin: Origin
    image_shape: tuple[int, ...]
    preprocessing: Preprocessing
    geometry: Geometry | None
    schedule: Schedule
    multiply_adds: int
    source: str | None

    @classmethod
    def of(cls, network: Network) -> "_Separate":
        return cls(*(getattr(network, name) for name in cls.__annotations__))


@dataclass(frozen=True)
class _Stored:
    """The keys of `manifest.json`, in every version."""

    model_hash: str
    architecture: dict[str, Any]
    geometry: Geometry
    preprocessing: Preprocessing
    schedule: Schedule
    labels: tuple[str, ...] | None
    num_outputs: int
    quantize: str | None
    files: dict[str, StoredFile]
    output_kind: OutputKind | None = None
    variants: dict[str, _Variant] = field(default_factory=dict)
    version: int = 1
    networks: dict[str, _Separate] = field(default_factory=dict)
    model_version: int | None = None


def _networks(stored: _Stored) -> list[Network]:
    shape = msgspec.convert(stored.architecture.get("image_shape"), tuple[int, ...])
    geometry, family = stored.geometry, family_of(stored.architecture)
    own = shape, stored.preprocessing, geometry, stored.schedule
    networks = [model := Network(None, Origin.EXPORTED, *own, geometry, family)]
    for name, x in stored.variants.items():
        origin = Origin.DISTILLED if x.distilled else Origin.RESIZED
        schedule = x.schedule or model.unpruned
        like = replace(model, name=name, origin=origin, image_shape=x.image_shape)
        networks.append(replace(like, geometry=x.geometry, schedule=schedule))
    for name, separate in stored.networks.items():
        networks.append(Network(name, exported=geometry, **vars(separate)))
    return networks


def _checked(network: Network) -> Network:
    shape, geometry = network.image_shape, network.geometry
    if geometry is None:
        if len(shape) != 3 or min(*shape, network.multiply_adds) < 1:
            raise ValueError(f"Impossible sizes: {network} takes images of {shape}")
        return network
    if max(geometry.num_layers, geometry.num_tokens) > _MAX_COUNT:
        raise ValueError(f"It has over {_MAX_COUNT} blocks or tokens")
    patches, widths = geometry.num_tokens - geometry.num_special, geometry.mlp_dims
    counts = *shape, *widths, geometry.num_layers, geometry.hidden_dim, patches
    whole = len(shape) in (3, 4) and len(widths) == geometry.num_layers
    if not whole or min(counts) < 1 or geometry.num_special < 0:
        raise ValueError(f"Impossible sizes: images of {shape}, and {geometry}")
    return replace(network, schedule=capped(Schedule(**network.schedule.get_config()), geometry))
