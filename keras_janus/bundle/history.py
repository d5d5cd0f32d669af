"""What a device's manifest says of its past. Being in that file, it changes in the same rename."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from keras_janus.bundle.folder import MANIFEST, VersionError, checksum
from keras_janus.bundle.manifest import LESSONS_ROLE, Manifest

VERSION = 1


@dataclass(frozen=True)
class History:
    """`source` is the `source_id` of what was last copied or fetched into the folder.

    `former` is what the folder held before the last update. Its files stay, for a rollback.
    """

    source: str | None = None
    former: Manifest | None = None

    def to_json(self) -> dict[str, Any]:
        """The keys that it adds to a manifest."""
        if self == History():
            return {}
        former = self.former and self.former.to_json()
        return {"history": {"version": VERSION, "source": self.source, "former": former}}


def read_history(folder: Path) -> History:
    stored = stored_manifest(folder).get("history")
    if stored is None:
        return History()
    if stored["version"] > VERSION:
        raise VersionError(
            f"The history in {folder / MANIFEST} has version {stored['version']}, and this "
            f"keras_janus reads up to version {VERSION}. Upgrade keras_janus."
        )
    return History(stored["source"], stored["former"] and Manifest.from_json(stored["former"]))


def source_id(manifest: Manifest) -> str:
    """Of a manifest without cloud weights. It is the same for a bundle and for its device copy."""
    # A copy marks its lessons as inherited. The roles of their pictures and heads tell them too.
    files = {role: file for role, file in manifest.files.items() if role != LESSONS_ROLE}
    return checksum(replace(manifest, files=files).to_json())


def stored_manifest(folder: Path) -> dict[str, Any]:
    """The folder's manifest, of whichever version, if its checksum holds."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        data = json.loads((folder / MANIFEST).read_bytes())
        if data.pop("checksum") == checksum(data):
            return data
    return {}


def listed_names(stored: dict[str, Any]) -> set[str]:
    """The files of a `stored_manifest`'s model, and of its former one."""
    with suppress(KeyError, TypeError, AttributeError):
        names = {Path(entry["name"]).name for entry in stored["files"].values()}
        return names | listed_names(stored.get("history", {}).get("former") or {})
    return set()
