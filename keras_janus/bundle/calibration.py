"""A bundle's measured accuracy, and the token codec's fitted tables."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from keras_janus.bundle.families import family_levels
from keras_janus.bundle.folder import Bundle
from keras_janus.bundle.manifest import BundleError, Manifest, StoredFile
from keras_janus.bundle.writing import Writer
from keras_janus.codecs.quantizer import Tables, Transform
from keras_janus.codecs.registry import IMAGE_CODECS, TOKEN_CODECS
from keras_janus.core.defaults import default_levels
from keras_janus.core.geometry import Geometry
from keras_janus.core.quality import Accuracy, CodecRecord, Level, Quality, share_interval
from keras_janus.core.schedule import Schedule

VERSION = 2
# Version 2 has a role of its own, so that a reader of version 1 passes it over and still answers.
_ROLE, _ROLE_OF_VERSION_1 = "measurements", "calibration"
CALIBRATION_ROLES = (_ROLE, _ROLE_OF_VERSION_1, "codec")


def read_accuracy(bundle: Bundle) -> Accuracy:
    """The bundle's measurements, or estimates if it has none."""
    manifest = bundle.manifest
    role = next(filter(bundle.has, (_ROLE, _ROLE_OF_VERSION_1)), None)
    if role is None:
        return replace(default_accuracy(manifest.geometry), levels=family_levels(manifest))
    data = json.loads(bundle.file(role).read_bytes())
    if data["version"] > VERSION:
        raise BundleError(
            f"The calibration of {bundle.folder} has version {data['version']}, and this "
            f"keras_janus reads up to version {VERSION}. Upgrade keras_janus."
        )
    if data["version"] == 1:
        return _from_version_1(data, manifest)
    return msgspec.convert(data, Accuracy)


def distilled_levels(bundle: Bundle) -> list[Level]:
    names = {name for name, variant in bundle.manifest.variants.items() if variant.distilled}
    return [x for x in read_accuracy(bundle).levels if x.variant in names] if names else []


def default_accuracy(geometry: Geometry, own: Schedule | None = None) -> Accuracy:
    """The default levels, and the codecs that need no calibration."""
    codecs = [CodecRecord(0, name, c.usual) for name, c in IMAGE_CODECS.items() if c.usual]
    for point in range(1, geometry.edge_only):
        codecs += [CodecRecord(point, name, c.usual) for name, c in TOKEN_CODECS.items() if c.usual]
    return Accuracy(default_levels(geometry, own), tuple(codecs))


def read_tables(bundle: Bundle) -> Tables | None:
    if not bundle.has("codec"):
        return None
    # Mapped, so that only the points in use take up memory.
    tables = np.asarray(np.load(bundle.file("codec"), mmap_mode="r", allow_pickle=False))
    transforms = {int(t[0, 0]): Transform(mean=t[1], spread=t[2], basis=t[3:]) for t in tables}
    return Tables(transforms, bundle.manifest.files["codec"].sha256)


def with_accuracy(writer: Writer, manifest: Manifest, accuracy: Accuracy) -> Manifest:
    """Stores `accuracy`, and returns the manifest that lists it."""
    data = msgspec.json.encode({"version": VERSION, **msgspec.to_builtins(accuracy)})
    files = {role: file for role, file in manifest.files.items() if role != _ROLE_OF_VERSION_1}
    return replace(manifest, files=files | {_ROLE: _store(writer, _ROLE, ".json", data)})


def with_tables(
    writer: Writer, manifest: Manifest, transforms: Mapping[int, Transform]
) -> Manifest:
    """Stores the codec's tables, and returns the manifest that lists them."""
    if not transforms:  # A model of one block never sends patch tokens.
        return manifest
    rows = [
        np.vstack([np.full_like(t.mean, point), t.mean, t.spread, t.basis])
        for point, t in sorted(transforms.items())
    ]
    buffer = io.BytesIO()  # NumPy's own error for a failed write gives no cause.
    np.save(buffer, np.array(rows, "<f4"))
    stored = _store(writer, "codec", ".npy", buffer.getvalue())
    return replace(manifest, files=manifest.files | {"codec": stored})


def _store(writer: Writer, role: str, suffix: str, data: bytes) -> StoredFile:
    return writer.store(role, suffix, lambda path: path.write_bytes(data))


@dataclass(frozen=True)
class _Version1:
    @dataclass(frozen=True)
    class Entry:
        schedule: Schedule
        quality: Quality

    held_out_images: int
    ladder: tuple[Entry, ...]
    codecs: tuple[CodecRecord, ...]


def _from_version_1(data: dict[str, Any], manifest: Manifest) -> Accuracy:
    if manifest.output_kind != "softmax":  # Version 1 measured every model as if it were one.
        return default_accuracy(manifest.geometry, manifest.schedule)
    stored = msgspec.convert(data, _Version1)

    def counted(quality: Quality) -> Quality:
        images = stored.held_out_images
        return replace(quality, images=images, lower=share_interval(quality.agreement, images)[0])

    levels = [
        Level(e.schedule, counted(e.quality), manifest.cost(e.schedule)) for e in stored.ladder
    ]
    levels[0] = replace(levels[0], quality=Quality())
    codecs = [replace(record, quality=counted(record.quality)) for record in stored.codecs]
    return Accuracy(tuple(levels), tuple(codecs))
