"""Opening a bundle: its model as the manifest gives it, and the lessons that hold beside it."""

import io
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from keras_janus.bundle import migrate
from keras_janus.bundle.lessons import (
    DATABASE,
    Lesson,
    Lessons,
    OwnLessons,
    blob_ids,
    read_blob,
    read_own_lessons,
)
from keras_janus.bundle.manifest import (
    LESSONS_ROLE,
    UNLABELLED_ROLE,
    BundleError,
    Manifest,
    checksum,
)
from keras_janus.bundle.unlabelled import Unlabelled
from keras_janus.core.files import sha256_of
from keras_janus.core.network import Network
from keras_janus.core.photo_record import PhotoRecord
from keras_janus.core.task import OutputKind

MANIFEST, FORMAT = "manifest.json", "keras-janus-bundle"


class VersionError(BundleError):
    """A bundle of a later release."""


@dataclass(frozen=True)
class History:
    """A device's past. It is stored in the manifest, and so changes in the same rename.

    `source` identifies what was last copied or fetched into the folder. `former` is the model
    before the last update, whose files stay for a rollback. `published_at` is the source's, and
    `rejected` has the sources that were rolled back from.
    """

    source: str | None = None
    former: Manifest | None = None
    published_at: int | None = None
    rejected: tuple[str, ...] = ()


@dataclass(frozen=True)
class BundleFolder:
    """One state of a bundle. Lessons are read when they are first needed, and then stay the same.

    `version` is that of the stored manifest, and `released_id` its `migrate.source_id`.
    `published_at` orders a bundle's states, in nanoseconds since 1970. A device copy has its
    bundle's, and a bundle of an earlier release has none.
    """

    folder: Path
    manifest: Manifest
    history: History = History()
    version: int = migrate.VERSION
    released_id: str | None = None
    published_at: int | None = None

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "BundleFolder":
        folder = Path(folder)
        if not (folder / MANIFEST).is_file():
            cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise BundleError(
                f"{folder} is not a bundle: {cause}. Make one with `keras-janus export`."
            )
        return cls.parse((folder / MANIFEST).read_bytes(), folder, str(folder))

    @classmethod
    def parse(cls, content: bytes, folder: Path, place: str) -> "BundleFolder":
        """From the manifest of `place`, a folder or a URL, whose files are to be in `folder`."""
        stored = _checked_json(content, place)
        try:
            data = migrate.manifest(stored)
            past = data.get("history") or {}
            former = past.get("former") and Manifest.from_json(past["former"])
            rejected = tuple(past.get("rejected", ()))
            history = History(
                past.get("source"), former or None, past.get("published_at"), rejected
            )
            published_at = msgspec.convert(data.get("published_at"), int | None)
            manifest, released_id = Manifest.from_json(data), migrate.source_id(stored)
            return cls(folder, manifest, history, stored["version"], released_id, published_at)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise BundleError(f"{place}/{MANIFEST} is damaged: {error}") from error

    @staticmethod
    def is_at(folder: str | os.PathLike[str]) -> bool:
        """Whether `folder` has a manifest that calls itself a bundle's, damaged or not."""
        path = Path(folder, MANIFEST)
        return os.path.isfile(path) and FORMAT.encode() in path.read_bytes()  # noqa: PTH113

    def has(self, role: str) -> bool:
        return role in self.manifest.files

    @property
    def paths(self) -> list[Path]:
        """All that is stored, unchecked."""
        names = [MANIFEST, *(stored.name for stored in self.manifest.files.values())]
        paths = [self.folder / Path(name).name for name in names]
        return paths + list(self.folder.glob(DATABASE))

    def require(self, role: str) -> None:
        if not self.has(role):
            remedy = "A device copy lacks the cloud's weights: use the full bundle."
            if self.has("cloud"):
                remedy = "Add or distil that network again: version 0.2 kept no such weights."
            raise BundleError(f"The bundle {self.folder} has no {role} file. {remedy}")

    def path(self, role: str) -> Path:
        self.require(role)
        name = self.manifest.files[role].name
        if not (path := self.folder / Path(name).name).is_file():
            raise BundleError(f"The bundle {self.folder} is damaged: {name} is missing")
        return path

    def check(self, role: str, path: Path) -> None:
        """Raises unless `path`, the file or a copy of it, has the content that it should."""
        if sha256_of(path) != (stored := self.manifest.files[role]).sha256:
            raise BundleError(
                f"The bundle {self.folder} is damaged: {stored.name} does not match its hash"
            )

    def file(self, role: str) -> Path:
        """The path of one of the model's files, after checking its content."""
        self.check(role, path := self.path(role))
        return path

    def problem(self, role: str) -> str | None:
        """Why `file` would raise, if it would."""
        try:
            self.file(role)
        except BundleError as error:
            return str(error)
        return None

    @cached_property
    def published(self) -> Lessons:
        """The lessons that came with the model."""
        if not self.has(LESSONS_ROLE):
            return Lessons()
        return msgspec.json.decode(self.file(LESSONS_ROLE).read_bytes(), type=Lessons)

    @cached_property
    def own(self) -> OwnLessons:
        listed = self.manifest.files.get(LESSONS_ROLE)
        own = read_own_lessons(self.folder)
        return migrate.with_packed_lessons(own, self.folder, listed.name if listed else None)

    @cached_property
    def lessons(self) -> Lessons:
        return self.own.over(self.published, self.manifest.classes)

    @cached_property
    def unlabelled(self) -> Unlabelled:
        """Those whose features are of this model and its frozen network, and that are no lesson."""
        found, frozen = Unlabelled(), self.manifest.frozen
        if frozen is None:
            return found
        stored = [self.file(UNLABELLED_ROLE).read_bytes()] if self.has(UNLABELLED_ROLE) else []
        stored += [read_blob(self.folder, self.own.unlabelled)] if self.own.unlabelled else []
        for each in map(Unlabelled.load, stored):
            if {self.manifest.model_hash, self.weights_id(frozen)} <= each.columns.keys():
                found = found.plus(each)
        taken = [x.photo for x in (*self.lessons.lessons, *self.own.forgotten) if x.photo]
        return found.only(~np.isin(found.photos, taken))

    @property
    def changed_at(self) -> int | None:
        """`published_at`, or the time of its last lesson if that is later."""
        return max(self.published_at or 0, self.own.changed_at) or None

    @property
    def former_lessons(self) -> Lessons:
        """Those that came with the former model. A damaged list brings nothing back."""
        with suppress(BundleError):
            if self.history.former:
                return BundleFolder(self.folder, self.history.former).published
        return Lessons()

    @property
    def has_database(self) -> bool:
        """Whether the model's files do not tell all about the lessons, or soon will not."""
        return self.own != OwnLessons() or bool(self.stored_ids)

    def with_own(self, own: OwnLessons) -> "BundleFolder":
        """The bundle as it will be once `own` is stored."""
        changed = replace(self)
        vars(changed)["own"] = own
        return changed

    @property
    def classes(self) -> tuple[str, ...]:
        """The model's own classes, and then those that only lessons have."""
        own = set(self.manifest.classes)
        return (*self.manifest.classes, *(x for x in self.lessons.labels if x not in own))

    @property
    def lesson_classes(self) -> np.ndarray:
        """Each lesson's place among `classes`."""
        places = {name: place for place, name in reversed(list(enumerate(self.classes)))}
        return np.array([places[lesson.label] for lesson in self.lessons.lessons], int)

    @property
    def output_kind(self) -> OutputKind:
        """What its answers are: lessons make a classifier of an embedding model."""
        if not self.manifest.task.has_classes and self.lessons.lessons:
            return "softmax"
        return self.manifest.output_kind

    @cached_property
    def stored_ids(self) -> set[str]:
        """Of the pictures, and of the features of known photos, that the database holds."""
        return blob_ids(self.folder)

    def unused_ids(self) -> set[str]:
        """Those of `stored_ids` that no lesson needs, even after a rollback."""
        if not self.stored_ids:
            return set()
        former = self.former_lessons.without(self.own.forgotten)
        pictures = {x.picture for x in (*self.lessons.lessons, *former.lessons)}
        return self.stored_ids - pictures - {*self.own.known.values(), self.own.unlabelled}

    @cached_property
    def _packed(self) -> dict[str, bytes]:
        return dict(migrate.packed_pictures(self.folder))

    def without_pictures(self, lessons: Iterable[Lesson]) -> list[Lesson]:
        """Those that were taught elsewhere."""
        unstored = [lesson for lesson in lessons if lesson.picture not in self.stored_ids]
        return [lesson for lesson in unstored if lesson.picture not in self._packed]

    def picture(self, lesson: Lesson) -> bytes:
        return self._packed.get(lesson.picture) or read_blob(self.folder, lesson.picture)

    def weights_id(self, network: Network) -> str:
        """The exported model's and a frozen network's are the same at any precision."""
        if network.weights_hash:
            return network.weights_hash
        if network.has_own_weights:
            stored = self.manifest.files.get(network.role)
            return stored.sha256 if stored else network.role
        return self.manifest.model_hash

    def class_features_id(self, network: Network) -> str | None:
        """The SHA-256 of `class_features`, if the network has any."""
        stored = self.manifest.files.get(network.classes_role)
        return self.own.known.get(self.weights_id(network), stored.sha256 if stored else None)

    def class_features(self, network: Network) -> bytes:
        """The `.npz` file of what the network sees in photos of the model's own classes."""
        if (blob := self.own.known.get(self.weights_id(network))) is None:
            return self.file(network.classes_role).read_bytes()
        return read_blob(self.folder, blob)

    def can_learn(self, network: Network) -> bool:
        """Whether a lesson can be weighed against the classes that the network has already."""
        if self.manifest.takes_video:
            return False
        needed = {self.manifest.model, network} - {self.manifest.frozen}
        return not self.manifest.task.has_classes or all(map(self.class_features_id, needed))

    def training_record(self, networks: Iterable[Network]) -> PhotoRecord | None:
        """The photos that `networks` were trained on, if any are on record."""
        joint = None
        for role in filter(self.has, {network.photos_role for network in networks}):
            joint = msgspec.json.decode(self.file(role).read_bytes(), type=PhotoRecord).after(joint)
        return joint

    def photo_record(self, networks: Sequence[Network]) -> PhotoRecord | None:
        """As `training_record`, with the photos that `teach` was given, with labels or without."""
        taught = {x.photo for x in self.lessons.lessons if x.photo is not None}
        taught |= set(self.unlabelled.photos.tolist())
        if self.class_features_id(self.manifest.model):
            with np.load(io.BytesIO(self.class_features(self.manifest.model))) as arrays:
                taught |= set(arrays["photos"].tolist() if "photos" in arrays else ())
        trained = self.training_record(networks)
        return PhotoRecord(frozenset(taught)).after(trained) if taught else trained


def _checked_json(content: bytes, place: str) -> dict[str, Any]:
    path = f"{place}/{MANIFEST}"
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{path} is damaged: {error}") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise BundleError(f"{path} is not the manifest of a keras_janus bundle")
    version = data.get("version")
    if version not in range(1, migrate.VERSION + 1):
        later = isinstance(version, int) and version > migrate.VERSION
        raise (VersionError if later else BundleError)(
            f"The bundle {place} has format version {version!r}, and this keras_janus reads "
            f"up to version {migrate.VERSION}. Upgrade keras_janus."
        )
    if data.pop("checksum", None) != checksum(data):
        raise BundleError(f"{path} is damaged or was edited: its checksum differs")
    return data
