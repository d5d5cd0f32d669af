"""Opening a bundle, and changing one without ever leaving it broken.

Files are named after their content, and the manifest is replaced last, in one rename. Until then
the former manifest and all that it names are untouched.
"""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_janus.bundle.manifest import FORMAT, VERSION, BundleError, Manifest, StoredFile
from keras_janus.core.files import PARTIAL_PREFIX, publish, sha256_of, write_atomically

MANIFEST = "manifest.json"
_STORED_NAME = re.compile(r"(edge|cloud|calibration|codec)-[0-9a-f]{12}\.[a-z]+")


@dataclass(frozen=True)
class Bundle:
    """An opened bundle."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Bundle":
        folder = Path(folder)
        data = _read_manifest(folder)
        version = data.get("version")
        if version != VERSION:
            raise BundleError(
                f"The bundle {folder} has format version {version!r}, and this keras_janus reads "
                f"version {VERSION}. Upgrade keras_janus."
            )
        if data.pop("checksum", None) != _checksum(data):
            raise BundleError(f"{folder / MANIFEST} is damaged or was edited: its checksum differs")
        try:
            return cls(folder, Manifest.from_json(data))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise BundleError(f"{folder / MANIFEST} is damaged: {error!r}") from error

    def has(self, role: str) -> bool:
        return role in self.manifest.files

    def require(self, role: str) -> None:
        if not self.has(role):
            raise BundleError(
                f"The bundle {self.folder} has no {role} file. A device copy lacks the cloud's "
                "weights: use the full bundle."
            )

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


def check_destination(folder: Path) -> None:
    """Raises if a bundle cannot go in `folder` without harming what is there."""
    if folder.exists() and not folder.is_dir():
        raise BundleError(f"A bundle is a folder, but {folder} is a file")
    if (folder / MANIFEST).exists() and not any(map(_is_ours, folder.iterdir())):
        raise BundleError(f"{folder} holds a {MANIFEST} that is not a bundle's: choose another")


def store(role: str, scratch: Path) -> StoredFile:
    """Gives a staged file its lasting name. It joins the bundle once `commit` lists it."""
    digest = sha256_of(scratch)
    stored = StoredFile(f"{role}-{digest[:12]}{scratch.suffix}", digest)
    publish(scratch, scratch.with_name(stored.name))
    return stored


def commit(folder: Path, manifest: Manifest) -> Bundle:
    """Makes `manifest` the folder's, then removes what earlier writes left behind."""
    data = manifest.to_json()
    text = json.dumps({**data, "checksum": _checksum(data)}, indent=1, ensure_ascii=False)
    write_atomically(folder / MANIFEST, f"{text}\n".encode())
    current = {stored.name for stored in manifest.files.values()}
    for path in folder.iterdir():
        if path.name not in current and _is_ours(path):
            path.unlink(missing_ok=True)
    return Bundle(folder, manifest)


def _is_ours(path: Path) -> bool:
    return bool(_STORED_NAME.fullmatch(path.name)) or path.name.startswith(PARTIAL_PREFIX)


def _checksum(data: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise BundleError(f"{folder} is not a bundle: {cause}. Make one with `keras-janus export`.")
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise BundleError(f"{path} is damaged: {error}") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise BundleError(f"{path} is not the manifest of a keras_janus bundle")
    return data
