"""From what any release stored to today's format. No other file knows a bundle's versions.

Opening a bundle converts its JSON in memory. The first write stores the result.
"""

import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from keras_janus.bundle.lessons import Lesson, Lessons, OwnLessons
from keras_janus.bundle.manifest import BundleError, Manifest, checksum, is_cloud_role, kind_of_role
from keras_janus.core.quality import EXACT, share_interval
from keras_janus.core.task import default_kind

VERSION, CALIBRATION_VERSION = 4, 3
# Stored files keep their roles, since `result.model` hashes those: "calibration" is version 1's,
# and "codec" holds tables that nothing reads. The next calibration drops both.
MEASUREMENT_ROLES, OUTDATED_ROLES = ("measurements", "calibration"), ("calibration", "codec")
_HASH = "[0-9a-f]" * 12


def manifest(data: dict[str, Any]) -> dict[str, Any]:
    """The JSON of `manifest.json`, of any version up to `VERSION`."""
    if data["version"] == VERSION:
        return data
    history = data.get("history") or {}
    former = history.get("former")
    model = {
        "name": None,
        "origin": "exported",
        "image_shape": data["architecture"]["image_shape"],
        **{key: data[key] for key in ("preprocessing", "geometry", "schedule")},
    }
    zeros, networks = [0] * data["geometry"]["num_layers"], [model]
    unpruned = {"merge": zeros, "drop": zeros, "method": "bipartite"}
    for name, variant in data.get("variants", {}).items():
        origin = "distilled" if variant.get("distilled") else "resized"
        schedule = variant.get("schedule") or unpruned
        networks.append(model | variant | {"name": name, "origin": origin, "schedule": schedule})
    networks += [{"name": name, **each} for name, each in data.get("networks", {}).items()]
    kind = data.get("output_kind") or default_kind(data["architecture"].get("num_classes"))
    # The pictures move to the database, and the discriminants are fitted again.
    files = data["files"].items()
    return data | {
        "networks": networks,
        "output_kind": kind,
        "files": {k: x for k, x in files if kind_of_role(k) not in ("pictures", "head", "basis")},
        "history": {"source": history.get("source"), "former": former and manifest(former)},
    }


def source_id(data: dict[str, Any]) -> str | None:
    """What a device of version 3 noted as its source, when it took the bundle of this JSON."""
    if data["version"] == VERSION:
        return None
    files = {k: x for k, x in data["files"].items() if k != "lessons" and not is_cloud_role(k)}
    model = {key: value for key, value in data.items() if key not in ("history", "revision")}
    version = 3 if data.get("networks") else data.get("model_version")  # As without lessons.
    return checksum(model | {"files": files, "version": version})


def calibration(data: dict[str, Any], model: Manifest) -> dict[str, Any] | None:
    """The JSON of a calibration of any version. None if its figures mean nothing."""
    if data["version"] > CALIBRATION_VERSION:
        raise BundleError(
            f"The bundle's calibration has version {data['version']}, and this keras_janus reads "
            f"up to version {CALIBRATION_VERSION}. Upgrade keras_janus."
        )
    if data["version"] == 1:  # It measured every model as if it were a softmax classifier.
        return calibration(_second_version(data), model) if model.output_kind == "softmax" else None
    if data["version"] == CALIBRATION_VERSION:
        return data
    cascades = []
    for place, level in enumerate(data["levels"]):
        for each in level.get("thresholds", ()):  # Cascades to the server, by the image's codec.
            for name, agreement in each["agreement"].items():
                codec, top1 = (None, each.get("top1")) if name == "exact" else (name, None)
                figures = each["share"], agreement, top1, level["quality"].get("images", 0)
                cascades.append([place, 0, codec, each["margin"], *figures])
    cascades += [[*row[:2], None, *row[2:]] for row in data.get("cascades", ())]
    codecs = [route for route in data["codecs"] if not route["codec"].startswith("pca")]
    levels = [{"variant": None} | level for level in data["levels"]]
    changed = {"levels": levels, "codecs": codecs, "cascades": cascades}
    return {"kind": model.output_kind} | data | changed


def _second_version(data: dict[str, Any]) -> dict[str, Any]:
    def counted(measured: dict[str, Any]) -> dict[str, Any]:
        quality, images = measured["quality"], data["held_out_images"]
        lower = share_interval(quality["agreement"], images)[0]
        return measured | {"quality": quality | {"images": images, "lower": lower}}

    first, *pruned = data["ladder"]
    levels = [first | {"quality": msgspec.to_builtins(EXACT)}, *map(counted, pruned)]
    return {"version": 2, "levels": levels, "codecs": list(map(counted, data["codecs"]))}


class _PackedLesson(Lesson, frozen=True):
    inherited: bool = False
    pack: str | None = None


class _PackedLessons(msgspec.Struct):
    labels: tuple[str, ...]
    lessons: tuple[_PackedLesson, ...]


def packs(folder: Path) -> list[Path]:
    """Version 3 kept pictures in these files. They count even if a later manifest was copied in."""
    return sorted(folder.glob(f"pictures-{_HASH}-{_HASH}.zip"))


def with_packed_lessons(own: OwnLessons, folder: Path, current: str | None) -> OwnLessons:
    """`own`, over the lessons that version 3 was taught here. `current` names its latest list."""
    if not (roles := {path.stem.rpartition("-")[0] for path in packs(folder)}):
        return own
    lists = folder.glob(f"lessons-{_HASH}.json")
    found, order = Lessons(), tuple[str, ...]()
    for path in sorted(lists, key=lambda x: (x.name == current, x.stat().st_mtime_ns)):
        with suppress(msgspec.DecodeError):  # If the manifest lists it, opening says so.
            stored = msgspec.json.decode(path.read_bytes(), type=_PackedLessons)
            taught = [x for x in stored.lessons if x.pack in roles and not x.inherited]
            found = found.plus([Lesson(x.picture, x.label, x.stretched, x.photo) for x in taught])
            order = stored.labels if taught else order
    lessons = found.without(own.forgotten).plus(own.lessons).lessons
    return replace(own, lessons=lessons, order=own.order or order)


def packed_pictures(folder: Path) -> Iterator[tuple[str, bytes]]:
    """Each intact picture with its id, whether it was taught here or inherited."""
    for path in packs(folder):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as pack:
            for name in pack.namelist():
                yield name.removesuffix(".jpg"), pack.read(name)
