"""A bundle's calibration: measured accuracy, and the codec's fitted tables."""

import io
import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from keras_janus.bundle.folder import Bundle, commit, store
from keras_janus.bundle.manifest import BundleError, Manifest, StoredFile
from keras_janus.codecs.quantizer import Transform
from keras_janus.core.defaults import default_accuracy
from keras_janus.core.files import staged
from keras_janus.core.quality import Accuracy, CodecRecord, Quality, Rung
from keras_janus.core.schedule import Schedule
from keras_janus.wire.packet import Packets

logger = logging.getLogger("keras_janus")

VERSION = 1


def read_accuracy(bundle: Bundle) -> Accuracy:
    """The bundle's measurements, or the defaults if it has none."""
    if not bundle.has("calibration"):
        return default_accuracy(bundle.manifest.geometry)
    data = json.loads(bundle.file("calibration").read_bytes())
    if data["version"] != VERSION:
        raise BundleError(
            f"The calibration of {bundle.folder} has version {data['version']}, and this "
            f"keras_janus reads version {VERSION}. Upgrade keras_janus."
        )
    ladder = [Rung(Schedule(**r["schedule"]), Quality(**r["quality"])) for r in data["ladder"]]
    codecs = [CodecRecord(**{**c, "quality": Quality(**c["quality"])}) for c in data["codecs"]]
    return Accuracy(tuple(ladder), tuple(codecs))


def surviving_calibration(folder: Path, new: Manifest) -> dict[str, StoredFile]:
    """The calibration files in `folder` that still hold for the export which replaces it."""
    try:
        former = Bundle.open(folder)
        roles = [role for role in ("calibration", "codec") if former.has(role)]
        for role in roles:
            former.file(role)
    except BundleError:
        return {}
    old = former.manifest
    if (old.model_hash, old.quantize, old.schedule) == (new.model_hash, new.quantize, new.schedule):
        return {role: old.files[role] for role in roles}
    if roles:
        logger.warning("%s was calibrated for another model or precision: calibrate again", folder)
    return {}


def open_packets(bundle: Bundle) -> Packets:
    """The bundle's packet reader and writer, with its fitted tables if it has them."""
    if not bundle.has("codec"):
        return Packets(bundle.manifest)
    tables = _map_transforms(bundle.file("codec"))
    return Packets(bundle.manifest, tables, bundle.manifest.files["codec"].sha256)


def write_calibration(
    bundle: Bundle, accuracy: Accuracy, transforms: Mapping[int, Transform], held_out: int
) -> Bundle:
    """Adds both files to the bundle in one step."""
    with staged(bundle.folder, ".json") as results, staged(bundle.folder, ".npy") as tables:
        data = {"version": VERSION, "held_out_images": held_out, **asdict(accuracy)}
        results.write_text(json.dumps(data))
        files = {"calibration": store("calibration", results)}
        if transforms:  # A model of one block never sends patch tokens.
            buffer = io.BytesIO()  # NumPy's own error for a failed write gives no cause.
            np.save(buffer, np.stack([_as_rows(*item) for item in sorted(transforms.items())]))
            tables.write_bytes(buffer.getvalue())
            files["codec"] = store("codec", tables)
    manifest = replace(bundle.manifest, files={**bundle.manifest.files, **files})
    return commit(bundle.folder, manifest)


def _as_rows(point: int, transform: Transform) -> np.ndarray:
    rows = [np.full_like(transform.mean, point), transform.mean, transform.spread, transform.basis]
    return np.vstack(rows).astype("<f4")


def _map_transforms(path: Path) -> dict[int, Transform]:
    # Mapped, so that only the points in use take up memory.
    tables = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    return {int(t[0, 0]): Transform(mean=t[1], spread=t[2], basis=t[3:]) for t in tables}
