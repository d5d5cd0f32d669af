"""Opening a bundle."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_janus.bundle.manifest import FORMAT, VERSION, BundleError, Manifest
from keras_janus.core.files import sha256_of

MANIFEST = "manifest.json"


class VersionError(BundleError):
    """A bundle of a later release."""


@dataclass(frozen=True)
class BundleFolder:
    """An opened bundle. Its `revision` rises with each change that running clients follow."""

    folder: Path
    manifest: Manifest
    revision: int = 0

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "BundleFolder":
        folder = Path(folder)
        if not (folder / MANIFEST).is_file():
            cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise BundleError(
                f"{folder} is not a bundle: {cause}. Make one with `keras-janus export`."
            )
        return cls(folder, *parse_manifest((folder / MANIFEST).read_bytes(), str(folder)))

    @staticmethod
    def is_at(folder: str | os.PathLike[str]) -> bool:
        """Whether `folder` has a manifest that calls itself a bundle's, damaged or not."""
        path = Path(folder, MANIFEST)
        return os.path.isfile(path) and FORMAT.encode() in path.read_bytes()  # noqa: PTH113

    def has(self, role: str) -> bool:
        return role in self.manifest.files

    @property
    def paths(self) -> list[Path]:
        """The manifest and all that it lists, unchecked."""
        names = [MANIFEST, *(stored.name for stored in self.manifest.files.values())]
        return [self.folder / Path(name).name for name in names]

    def require(self, role: str) -> None:
        if not self.has(role):
            remedy = "A device copy lacks the cloud's weights: use the full bundle."
            if self.has("cloud"):
                remedy = "Add or distil that network again: version 0.2 kept no such weights."
            raise BundleError(f"The bundle {self.folder} has no {role} file. {remedy}")

    def file(self, role: str) -> Path:
        """The path of one of the bundle's files, after checking its content."""
        self.require(role)
        stored = self.manifest.files[role]
        path = self.folder / Path(stored.name).name
        if not path.is_file():
            raise BundleError(f"The bundle {self.folder} is damaged: {stored.name} is missing")
        if sha256_of(path) != stored.sha256:
            raise BundleError(
                f"The bundle {self.folder} is damaged: {stored.name} does not match its hash"
            )
        return path

    def problem(self, role: str) -> str | None:
        """Why `file` would raise, if it would."""
        try:
            self.file(role)
        except BundleError as error:
            return str(error)
        return None


def checksum(data: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def parse_manifest(content: bytes, place: str) -> tuple[Manifest, int]:
    """The manifest of the bundle at `place`, a folder or a URL, and its revision."""
    path = f"{place}/{MANIFEST}"
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{path} is damaged: {error}") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise BundleError(f"{path} is not the manifest of a keras_janus bundle")
    version = data.get("version")
    if version not in range(1, VERSION + 1):
        later = isinstance(version, int) and version > VERSION
        raise (VersionError if later else BundleError)(
            f"The bundle {place} has format version {version!r}, and this keras_janus reads "
            f"up to version {VERSION}. Upgrade keras_janus."
        )
    if data.pop("checksum", None) != checksum(data):
        raise BundleError(f"{path} is damaged or was edited: its checksum differs")
    try:
        return Manifest.from_json(data), int(data.get("revision", 0))
    except (ValueError, TypeError) as error:
        raise BundleError(f"{path} is damaged: {error}") from error
