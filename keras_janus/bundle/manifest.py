"""What a bundle says about itself."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec

from keras_janus.core.defaults import family_of
from keras_janus.core.geometry import Geometry
from keras_janus.core.network import Network, Origin, short_names
from keras_janus.core.schedule import Schedule, capped
from keras_janus.core.task import TASKS, OutputKind, Task
from keras_janus.media.preprocessing import Preprocessing

LESSONS_ROLE, UNLABELLED_ROLE, FIGURES_ROLE = "lessons", "unlabelled", "figures"
_MAX_COUNT = 2**20


class BundleError(ValueError):
    """A folder that is not a usable bundle."""


@dataclass(frozen=True)
class StoredFile:
    name: str
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """A model: its networks, of which the first is the exported one, and their files.

    `model_hash` covers its architecture, preprocessing and float weights, so an int8 device and a
    float32 server of one model agree on it. `files` maps a role, such as "edge" or "cloud", to a
    file in the folder.
    """

    model_hash: str
    architecture: dict[str, Any]
    networks: tuple[Network, ...]
    labels: tuple[str, ...] | None
    num_outputs: int
    quantize: str | None
    files: dict[str, StoredFile]
    output_kind: OutputKind = "softmax"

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
    def preprocessings(self) -> frozenset[Preprocessing]:
        return frozenset(network.preprocessing for network in self.networks)

    @functools.cached_property
    def min_side(self) -> int:
        """The smallest size at which a large JPEG may be decoded for every network."""
        return max(each.min_side for each in self.preprocessings)

    @property
    def takes_video(self) -> bool:
        return len(self.image_shape) == 4

    @property
    def task(self) -> Task:
        return TASKS[self.output_kind]

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the model's own classes. An embedding model has none."""
        if not self.task.has_classes:
            return ()
        return self.labels or tuple(map(str, range(self.num_outputs)))

    @property
    def weight_sets(self) -> list[Network]:
        """The first network of each set of weights. A lower resolution shares the model's."""
        first = {network.role: network for network in reversed(self.networks)}
        return [network for network in self.networks if first[network.role] is network]

    @property
    def frozen(self) -> Network | None:
        """The small network that the model teaches, if there is one."""
        return next((x for x in self.networks if x.origin is Origin.FROZEN), None)

    def named(self, name: str) -> Network | None:
        """The network of this full or short name."""
        short = short_names(network.name for network in self.networks)
        return next((x for x in self.networks if name in (str(x), short[x.name])), None)

    def same_model(self, other: "Manifest") -> bool:
        """Whether what was measured or trained for one holds for the other."""
        keys = ("model_hash", "quantize", "schedule", "output_kind")
        return all(getattr(self, key) == getattr(other, key) for key in keys)

    def check_can_hold_others(self, *, frozen: bool = False) -> None:
        """Raises unless a separate network can go before the exported model."""
        if self.takes_video or not (frozen or self.task.has_classes):
            kind = "a video model" if self.takes_video else "an embedding model"
            raise ValueError(
                f"Another network can only go before a classifier of images. Received: {kind}"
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

    def only_files(self, wanted: Callable[[str], bool]) -> "Manifest":
        return replace(self, files={role: x for role, x in self.files.items() if wanted(role)})

    def to_json(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _StoredModel.__annotations__}
        fields["networks"] = tuple(map(_StoredNetwork.of, self.networks))
        return asdict(_StoredModel(**fields))

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Manifest":
        """Raises a `ValueError` for whatever is wrong with `data`."""
        stored = msgspec.convert(data, _StoredModel)
        if len(bytes.fromhex(stored.model_hash)) != 32:
            raise ValueError(f"Impossible hash: {stored.model_hash!r}")
        labels, outputs = stored.labels, stored.num_outputs
        if outputs < 1 or (labels is not None and len(labels) != outputs):
            raise ValueError(f"It has {len(labels or ())} labels for {outputs} outputs")
        return replace(cls(**vars(stored)), networks=_networks(stored))


def kind_of_role(role: str) -> str:
    return role.partition("-")[0]


def is_cloud_role(role: str) -> bool:
    """Whether a file of this role holds Keras weights, which a device copy leaves out."""
    return kind_of_role(role) in ("cloud", "keras")


def is_lessons_role(role: str) -> bool:
    """Whether a file of this role holds published lessons: their labels, features or figures."""
    return kind_of_role(role) in (LESSONS_ROLE, "features", UNLABELLED_ROLE, FIGURES_ROLE)


def checksum(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class _StoredNetwork:
    name: str | None
    origin: Origin
    image_shape: tuple[int, ...]
    preprocessing: Preprocessing
    geometry: Geometry | None
    schedule: Schedule
    multiply_adds: int = 0
    source: str | None = None
    weights_hash: str | None = None

    @classmethod
    def of(cls, network: Network) -> "_StoredNetwork":
        return cls(*(getattr(network, name) for name in cls.__annotations__))


@dataclass(frozen=True)
class _StoredModel:
    model_hash: str
    architecture: dict[str, Any]
    networks: tuple[_StoredNetwork, ...]
    labels: tuple[str, ...] | None
    num_outputs: int
    quantize: str | None
    files: dict[str, StoredFile]
    output_kind: OutputKind


def _networks(stored: _StoredModel) -> tuple[Network, ...]:
    first = stored.networks[0] if stored.networks else None
    if not (first and first.geometry and first.origin is Origin.EXPORTED and first.name is None):
        raise ValueError("Its first network is not an exported ViT")
    family, networks = family_of(stored.architecture), []
    for each in stored.networks:
        network = Network(exported=first.geometry, **vars(each))
        networks.append(network if network.is_separate else replace(network, family=family))
    return tuple(map(_checked, networks))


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
