"""From a network's outputs to a frame's answer, by the bundle's lessons."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import is_cloud_role, is_lessons_role, kind_of_role
from keras_janus.core.checks import is_number
from keras_janus.core.geometry import Activations
from keras_janus.core.network import Network, Origin
from keras_janus.core.plan import Calibration, Cascade, Level, Plan
from keras_janus.core.quality import Quality, share_interval
from keras_janus.core.task import Task
from keras_janus.teaching.discriminant import (
    DEFAULT_KNOWN_SHARE,
    SHARES,
    Discriminant,
    SmallDiscriminant,
    thresholds_of,
)

NO_MARGIN = -1.0  # Under every threshold.


@dataclass(frozen=True)
class Prediction:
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
    """A discriminant for each of a bundle's networks that has one. `read_heads` makes them.

    `manifest` is the bundle's, but with the classes and the task that the lessons give it.
    `taught` says whether there are lessons.
    """

    def __init__(self, bundle: BundleFolder, by_role: Mapping[str, Discriminant]) -> None:
        self.manifest, self.by_role, self.lessons = bundle.manifest, by_role, bundle.lessons
        self.taught, self.model_id = bool(self.lessons.lessons), model_id(bundle)
        self._embeds = not bundle.manifest.task.has_classes
        if self.taught:
            labels, kind = bundle.classes, bundle.output_kind
            self.manifest = replace(
                bundle.manifest, labels=labels, num_outputs=len(labels), output_kind=kind
            )

    def may_answer(self, network: Network) -> bool:
        """No network answers without the lessons."""
        return network.role in self.by_role or not (self.taught or network.origin is Origin.FROZEN)

    def calibration(self, stored: Calibration) -> Calibration:
        """`stored`, less the networks that may not answer, plus what cross-validation has found.

        What `calibrate` measured of the frozen network goes before that, but for the default.
        """
        found, frozen = stored.only(self.may_answer), self.manifest.frozen
        head = self.by_role.get(frozen.role) if frozen else None
        if not (frozen and isinstance(head, SmallDiscriminant) and len(head.cascades)):
            return found
        table: list[Any] = [
            [None if np.isnan(x) else x for x in row] for row in head.cascades.tolist()
        ]
        images, whole = int(head.judged), Plan(found.levels[0])
        (_, _, agreement, top1), *rows = table
        level = next(level for level in found.levels if level.network == frozen)
        if not level.quality.known:
            lower = share_interval(agreement, images)[0]
            level = replace(
                level, quality=Quality(agreement, float(head.loss), images, lower), top1=top1
            )
        cascades = [
            Cascade(level, threshold, whole, share, agreement, top1, images)
            for threshold, share, agreement, top1 in rows
        ]
        default = next(x for x in cascades if (x.agreement or 0) >= head.target)
        measured = any(cascade.first.network == frozen for cascade in found.cascades)
        return replace(found.plus([level], [] if measured else cascades), default=default)

    def answer(
        self, level: Level, outputs: Activations, known_share: float = DEFAULT_KNOWN_SHARE
    ) -> Prediction:
        task, logits = self.manifest.task, outputs.values
        embeds = self._embeds or level.network.origin is Origin.FROZEN
        features = logits if embeds else outputs.features
        head = self.by_role.get(level.network.role)
        if head is None or features is None:
            if self.taught:
                raise ValueError(f"The network {level.network} cannot use the lessons")
            return Prediction(task, logits, features)
        logits, distance, mistakable = head.answer(features, None if embeds else logits, task)
        threshold = self.threshold(level, known_share)
        unknown = None if threshold is None or distance is None else distance > threshold
        doubtful = level.network.has_own_weights and (mistakable or distance is None)
        return Prediction(task, logits, features, distance, unknown, doubtful)

    def threshold(self, level: Level, known_share: float = DEFAULT_KNOWN_SHARE) -> float | None:
        """The distance beyond which a frame is unknown, if there are enough photos to tell."""
        head = self.by_role.get(level.network.role)
        return head.threshold(known_share, level.known) if head and head.known.size else None

    def refitted(
        self, level: Level, distances: np.ndarray, weights: np.ndarray | None = None
    ) -> Level:
        """`level`, with the thresholds that these distances of fresh, known photos give."""
        told = np.isfinite(distances)
        thresholds = thresholds_of(distances[told], None if weights is None else weights[told])
        if self.threshold(level) is None or not thresholds.size:
            return level
        # Later lessons change the scale of all distances, so the ratio is what lasts.
        factors = thresholds / self.by_role[level.network.role].known
        return replace(level, known=tuple(factors.round(5).tolist()))


def check_known_share(value: Any) -> float:
    if not (is_number(value) and SHARES[0] <= value <= 1):
        raise ValueError(
            f"`known_share` must be from {SHARES[0]} to 1. Received: known_share={value!r}"
        )
    return float(value)


# Users have stored the hashes below, in archives' predictions and as the names of features. So
# what is hashed is spelled out here, and must not follow a record that is renamed or extended.


def features_key(bundle: BundleFolder, network: Network) -> str:
    """It changes whenever the network would give a picture other features."""
    return _short_hash(f"({bundle.manifest.files[network.role].sha256!r}, {_inputs_of(network)})")


def head_names(bundle: BundleFolder) -> dict[Network, str]:
    """The name of each discriminant that the bundle can have, after all that it is fitted to."""
    manifest, names = bundle.manifest, dict[Network, str]()
    taught, unlabelled = bool(bundle.lessons.lessons), bundle.unlabelled
    for network in manifest.weight_sets:
        key, classes = features_key(bundle, network), bundle.class_features_id(network)
        fitted_to: list[object] = [[key, classes, manifest.labels], bundle.lessons.digest]
        if network is manifest.frozen:  # It learns a classifier's classes from unlabelled photos.
            wanted = len(unlabelled) if manifest.task.has_classes else taught
            fitted_to += [names.get(manifest.model), unlabelled.digest]
        else:
            wanted = bundle.can_learn(network) and bool(classes or taught)
            refitted = network is manifest.model and not manifest.task.has_classes
            fitted_to += [unlabelled.digest] if refitted and len(unlabelled) else []
        if wanted:
            names[network] = f"head-{key}-{_short_hash(json.dumps(fitted_to))}"
    return names


def model_id(bundle: BundleFolder) -> str:
    """The same for a bundle and its device copy, and for two devices with the same lessons."""
    manifest, files = bundle.manifest, dict[str, str | None]()
    for role, file in manifest.files.items():
        if not (is_cloud_role(role) or is_lessons_role(role) or kind_of_role(role) == "photos"):
            files[role] = file.sha256
    for network in filter(bundle.class_features_id, manifest.weight_sets):
        files[network.classes_role] = bundle.class_features_id(network)
    files |= dict.fromkeys(head_names(bundle).values())
    networks = ", ".join(f"({x.name!r}, {_inputs_of(x)})" for x in manifest.networks)
    told = [manifest.model_hash, manifest.labels, manifest.output_kind, f"[{networks}]", files]
    return _short_hash(json.dumps(told, sort_keys=True))


def _inputs_of(network: Network) -> str:
    def fields(record: object, names: str) -> str:
        return ", ".join(f"{name}={getattr(record, name)!r}" for name in names.split())

    schedule = fields(network.schedule, "merge drop method")
    pixels = fields(network.preprocessing, "size resize interpolation scale mean std round_crop")
    return f"Schedule({schedule}), Preprocessing({pixels})"


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
