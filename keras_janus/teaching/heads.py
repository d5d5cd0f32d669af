"""From a network's outputs to a frame's answer, by the bundle's lessons."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from keras_janus.bundle.arrays import read_arrays
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.lessons import TAUGHT, Lessons, read_lessons
from keras_janus.bundle.manifest import Manifest, is_cloud_role, kind_of_role
from keras_janus.core.activations import Activations
from keras_janus.core.checks import is_number
from keras_janus.core.network import Network
from keras_janus.core.plan import Level
from keras_janus.core.task import Task
from keras_janus.teaching.discriminant import DEFAULT_KNOWN_SHARE, SHARES, Discriminant, limits_of

NO_MARGIN = -1.0  # Under every threshold.
_RULED_OUT = 30.0  # How far under its worst logit a network puts the classes that it lacks.


@dataclass(frozen=True)
class Reading:
    """One network's answer. `distance` is to the nearest class, where that can be told.

    A `doubtful` answer may have missed a lesson.
    """

    task: Task
    logits: np.ndarray
    features: np.ndarray | None = None
    distance: float | None = None
    unknown: bool | None = None
    doubtful: bool = False

    @cached_property
    def margin(self) -> float:
        return NO_MARGIN if self.unknown or self.doubtful else float(self.task.margin(self.logits))


class Heads:
    """A discriminant for each network that has one. Made from a manifest alone, it has none.

    `manifest` is the bundle's, but with the classes and the task that the lessons give it.
    `taught` says whether lessons change any answer.
    """

    def __init__(self, manifest: Manifest) -> None:
        self.manifest, self.taught, self.model_id = manifest, False, _model_id(manifest)
        self._embeds = not manifest.task.has_classes
        self.by_role: dict[str, Discriminant] = {}
        self.lessons = Lessons()

    @classmethod
    def read(cls, bundle: BundleFolder) -> "Heads":
        """Those that are stored, which are all once the bundle is `learned`."""
        heads = cls(bundle.manifest)
        heads.lessons = lessons = read_lessons(bundle)
        for network, role in head_roles(bundle.manifest, lessons).items():
            if bundle.has(role):
                heads.by_role[network.role] = Discriminant(**read_arrays(bundle, role))
        if heads.by_role and lessons.lessons:
            labels, kind = class_names(bundle.manifest, lessons), bundle.manifest.taught_kind
            heads.taught = True
            heads.manifest = replace(
                bundle.manifest, labels=labels, num_outputs=len(labels), output_kind=kind
            )
        return heads

    def answer(
        self, level: Level, outputs: Activations, known_share: float = DEFAULT_KNOWN_SHARE
    ) -> Reading:
        task, logits = self.manifest.task, outputs.values
        features = logits if self._embeds else outputs.features
        head = self.by_role.get(level.network.role)
        if head is None or features is None:
            if self.taught:
                missing = self.manifest.num_outputs - len(logits)
                logits = np.pad(logits, (0, missing), constant_values=logits.min() - _RULED_OUT)
            return Reading(task, logits, features, doubtful=self.taught)
        logits, distance, mistakable = head.answer(features, None if self._embeds else logits, task)
        limit = self.limit(level, known_share)
        unknown = None if limit is None or distance is None else distance > limit
        doubtful = level.network.has_own_weights and (mistakable or distance is None)
        return Reading(task, logits, features, distance, unknown, doubtful)

    def limit(self, level: Level, known_share: float = DEFAULT_KNOWN_SHARE) -> float | None:
        """The distance beyond which a frame is unknown, if there are enough photos to tell."""
        head = self.by_role.get(level.network.role)
        return head.limit(known_share, level.known) if head and head.known.size else None

    def refitted(self, level: Level, distances: np.ndarray) -> Level:
        """`level`, with the limits that these distances of fresh, known photos give."""
        limits = limits_of(distances[np.isfinite(distances)])
        if self.limit(level) is None or not limits.size:
            return level
        # Later lessons change the scale of all distances, so the ratio is what lasts.
        factors = limits / self.by_role[level.network.role].known
        if level.network.has_own_weights:  # These may be the photos that it has its classes from.
            factors = factors.clip(1)
        return replace(level, known=tuple(factors.round(5).tolist()))


def check_known_share(value: Any) -> float:
    if not (is_number(value) and SHARES[0] <= value <= 1):
        raise ValueError(
            f"`known_share` must be from {SHARES[0]} to 1. Received: known_share={value!r}"
        )
    return float(value)


def weight_sets(manifest: Manifest) -> list[Network]:
    """The first network of each set of weights. The others share its discriminant."""
    first = {network.role: network for network in reversed(manifest.networks)}
    return [network for network in manifest.networks if first[network.role] is network]


def learners(manifest: Manifest) -> list[Network]:
    return list(filter(manifest.can_learn, weight_sets(manifest)))


def features_key(manifest: Manifest, network: Network) -> str:
    """It changes whenever the network would give a picture other features."""
    made_by = manifest.files[network.role].sha256, network.schedule, network.preprocessing
    return _short_hash(repr(made_by))


def head_roles(manifest: Manifest, lessons: Lessons) -> dict[Network, str]:
    """The role of each discriminant that the bundle should have, named after all that it is of."""
    roles = {}
    for network in learners(manifest):
        classes = manifest.files.get(network.classes_role)
        if classes or lessons.lessons:
            of = features_key(manifest, network), classes and classes.sha256, manifest.labels
            roles[network] = f"head-{of[0]}-{_short_hash(json.dumps([of, lessons.digest]))}"
    return roles


def own_classes(manifest: Manifest) -> tuple[str, ...]:
    count = manifest.num_outputs * manifest.task.has_classes
    return (manifest.labels or tuple(map(str, range(count))))[:count]


def class_names(manifest: Manifest, lessons: Lessons) -> tuple[str, ...]:
    """The model's own classes, and then those that only lessons have."""
    own = own_classes(manifest)
    known = set(own)
    return (*own, *(label for label in lessons.labels if label not in known))


def _model_id(manifest: Manifest) -> str:
    """The same for a bundle and its device copy, and for two devices with the same lessons."""
    files = {
        role: None if kind_of_role(role) == "head" else file.sha256
        for role, file in manifest.files.items()
        if not is_cloud_role(role)
        if kind_of_role(role) == "head" or kind_of_role(role) not in (*TAUGHT, "photos")
    }
    recipes = [(x.name, x.schedule, x.preprocessing) for x in manifest.networks]
    told = [manifest.model_hash, manifest.labels, manifest.output_kind, repr(recipes), files]
    return _short_hash(json.dumps(told, sort_keys=True))


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
