"""A bundle's calibration: measured accuracy, and the codec's fitted tables."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from keras_janus.bundle.folder import Bundle, commit, store
from keras_janus.bundle.manifest import BundleError
from keras_janus.files import staged
from keras_janus.planning.defaults import default_accuracy
from keras_janus.planning.quality import Accuracy, CodecRecord, Quality, Rung
from keras_janus.planning.schedule import Schedule
from keras_janus.wire.codecs import FITTED_STEPS
from keras_janus.wire.packet import Packets
from keras_janus.wire.quantizer import Transform

VERSION = 1


def read_accuracy(bundle: Bundle, *, fitted_codecs: bool = True) -> Accuracy:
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
    usable = [record for record in codecs if fitted_codecs or record.codec not in FITTED_STEPS]
    return Accuracy(tuple(ladder), tuple(usable))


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
        np.save(tables, np.stack([_as_rows(*item) for item in sorted(transforms.items())]))
        files = {"calibration": store("calibration", results), "codec": store("codec", tables)}
    manifest = replace(bundle.manifest, files={**bundle.manifest.files, **files})
    return commit(bundle.folder, manifest)


def _as_rows(point: int, transform: Transform) -> np.ndarray:
    rows = [np.full_like(transform.mean, point), transform.mean, transform.spread, transform.basis]
    return np.vstack(rows).astype("<f4")


def _map_transforms(path: Path) -> dict[int, Transform]:
    # Mapped, so that only the points in use take up memory.
    tables = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    return {int(t[0, 0]): Transform(mean=t[1], spread=t[2], basis=t[3:]) for t in tables}
