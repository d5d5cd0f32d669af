"""Replacing a device's model in one rename, and going back."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from keras_janus.bundle.fetching import Fetcher, fetch_manifest, fetching, is_intact
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.former import with_later_lessons
from keras_janus.bundle.history import History, read_history, source_id
from keras_janus.bundle.keeping import intact_part, with_survivors, without_damaged
from keras_janus.bundle.lessons import with_lessons_of
from keras_janus.bundle.manifest import BundleError, Manifest, StoredFile
from keras_janus.bundle.sources import Source, TransferError, open_source
from keras_janus.bundle.writing import Writer, check_destination, writing
from keras_janus.edge.model import Model
from keras_janus.planning.options import Rules
from keras_janus.runtime.profiler import sample_pixels
from keras_janus.runtime.registry import open_engine, usable_runtimes
from keras_janus.teaching.heads import Heads
from keras_janus.teaching.learning import with_heads

logger = logging.getLogger("keras_janus")

PathLike = str | os.PathLike[str]
_RESTARTS = 2


def update_device(
    device: Path, location: PathLike, ca_file: PathLike | None = None
) -> dict[str, Any]:
    """As `Bundle.update`. The folder may also be empty or missing, or have a damaged manifest."""
    _held_by(device)
    source = open_source(location, ca_file)
    offered = fetch_manifest(source)
    with _explained(device), fetching(source, device) as fetcher:
        offered, wanted = _fetch(fetcher, source, offered, device)
        with writing(device) as writer:
            held = _held_by(device) or intact_part(device)  # Which warns of work that is lost.
            fetcher.move_in(writer, wanted)
            if held and _is_up_to_date(held, offered, writer.history):
                # A client that could not load a damaged file tries again at the next manifest.
                now = writer.commit(held.manifest) if wanted else held
            else:
                fetcher.move_in(writer, set(offered.files.values()) - set(wanted))
                try:
                    now = _switch(writer, offered, held)
                except BundleError as error:
                    raise BundleError(f"The model of {source.name} is refused. {error}") from error
    if not held:  # A mistyped folder would otherwise pass for the device's.
        logger.warning("%s held no model, and is now a device's folder", device)
    return _row(now, held) | {"files": fetcher.files, "bytes": fetcher.bytes}


def roll_back(device: Path) -> dict[str, Any]:
    """As `Bundle.rollback`."""
    BundleFolder.open(device)
    with _explained(device), writing(device) as writer:
        held = _held_by(device)
        if not (held and writer.history.former):
            raise BundleError(
                f"{device} has no former model: it was never updated, or is rolled back already"
            )
        manifest = _tried(writer, with_later_lessons(writer, writer.history.former, held))
        now = writer.commit(manifest, moves_clients=True, history=History())
    return _row(now, held) | {"files": 0, "bytes": 0}


def _held_by(device: Path) -> BundleFolder | None:
    """Raises unless the folder can take a device's model."""
    check_destination(device)
    try:
        held = BundleFolder.open(device)
    except BundleError:
        return None
    if held.has("cloud"):
        raise ValueError(
            f"{device} is a full bundle, whose cloud weights an update would remove. Update a "
            "device copy, or a new folder"
        )
    return held


def _fetch(
    fetcher: Fetcher, source: Source, offered: Manifest, device: Path, restarts: int = _RESTARTS
) -> tuple[Manifest, list[StoredFile]]:
    """What the source offers by the end, and those of its files that the device needs."""
    held, wanted = _held_by(device), list(offered.files.values())
    if held and read_history(device).source == source_id(offered):
        damaged = _damaged(device, held.manifest.files.values())
        wanted = damaged if set(damaged) <= set(wanted) else wanted
    try:
        fetcher.fetch(wanted)
    except TransferError as error:
        latest = offered
        with suppress(TransferError, BundleError):
            latest = fetch_manifest(source) if restarts else offered
        if latest == offered:
            raise error
        logger.info("%s has changed meanwhile, so its latest model is taken", source.name)
        return _fetch(fetcher, source, latest, device, restarts - 1)
    return offered, wanted


def _is_up_to_date(held: BundleFolder, offered: Manifest, history: History) -> bool:
    """Whatever the device has calibrated, removed or forgotten since it took that model."""
    files = held.manifest.files.values()
    return history.source == source_id(offered) and not _damaged(held.folder, files)


def _switch(writer: Writer, offered: Manifest, held: BundleFolder | None) -> BundleFolder:
    """Makes `offered`, whose files are in the folder, the device's model in the place of `held`."""
    intact, before = held and without_damaged(held), writer.history
    if intact and intact.manifest.same_model(offered):
        merged = with_survivors(writer, offered, intact, copied=True, networks=False)
    else:
        merged = with_lessons_of(writer, offered, intact, mirror=True)
    manifest, history = _tried(writer, merged), replace(before, source=source_id(offered))
    if held and held.manifest == manifest:
        return held
    if held and intact and before.source != history.source and _id(held.manifest) != _id(manifest):
        files, networks = intact.manifest.files, intact.manifest.networks
        if _damaged(writer.folder, files.values()) or any(x.role not in files for x in networks):
            logger.warning("The model that is replaced is damaged, and is not kept for a rollback")
        else:
            history = replace(history, former=intact.manifest)
    return writer.commit(manifest, moves_clients=True, history=history)


def _tried(writer: Writer, manifest: Manifest) -> Manifest:
    """`manifest` with its lessons learned, once each network has run a frame as a client would."""
    try:
        bundle = BundleFolder(writer.folder, with_heads(writer, manifest))
        model = Model(bundle, Rules())
        for runtime in usable_runtimes(bundle):
            _run_frames(model, runtime)
    except (OSError, BundleError):
        raise
    except Exception as error:  # Each runtime refuses a file with errors of its own.
        raise BundleError(f"The model does not run on this device: {error!r}") from error
    return bundle.manifest


def _run_frames(model: Model, runtime: str) -> None:
    engine, count = open_engine(model.bundle, runtime), model.manifest.num_outputs
    for network, level in {x.network: x for x in reversed(model.calibration.levels)}.items():
        *clip, _, _, channels = network.image_shape
        frame = network.frame(sample_pixels((*clip, *network.preprocessing.size, channels)))
        outputs = engine.run(frame, level.schedule, network=network.name)
        if outputs.values.shape != (count,) or not np.isfinite(outputs.values).all():
            raise BundleError(f"The network {network} does not give {count} finite values")
        model.read(level, outputs)


@contextmanager
def _explained(device: Path) -> Iterator[None]:
    """A write that fails says no more than "No space left on device"."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        told = f"Cannot update {device}: {error.strerror}"
        raise OSError(error.errno, told, error.filename) from error


def _damaged(folder: Path, files: Iterable[StoredFile]) -> list[StoredFile]:
    return [file for file in files if not is_intact(folder, file)]


def _id(manifest: Manifest) -> str:
    return Heads(manifest).model_id


def _row(now: BundleFolder, before: BundleFolder | None) -> dict[str, Any]:
    model = _id(now.manifest)
    return {"model": model, "changed": not before or _id(before.manifest) != model}
