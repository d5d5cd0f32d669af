"""Replacing a device's model in one rename, and going back. Its own lessons stay as they are."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from keras_janus.bundle.fetching import Fetcher, fetching, is_intact
from keras_janus.bundle.folder import BundleFolder, History
from keras_janus.bundle.lessons import DATABASE, check_limits
from keras_janus.bundle.manifest import BundleError, Manifest, StoredFile
from keras_janus.bundle.replacing import intact_work, with_kept_work
from keras_janus.bundle.sources import Offer, Source, TransferError, open_source
from keras_janus.bundle.writing import Writer, check_destination, writing
from keras_janus.edge.model import Model
from keras_janus.edge.options import Rules
from keras_janus.runtime.profiler import sample_pixels
from keras_janus.runtime.registry import open_engine, usable_runtimes
from keras_janus.teaching.heads import model_id
from keras_janus.teaching.learning import commit, learn, tidy_cache

logger = logging.getLogger("keras_janus")

PathLike = str | os.PathLike[str]
_RESTARTS = 2


def update_device(
    device: Path, location: PathLike, ca_file: PathLike | None = None
) -> dict[str, Any]:
    """As `Bundle.update`. The folder may also be empty or missing, or have a damaged manifest."""
    _held_by(device)
    source = open_source(location, ca_file)
    offer = _offer_of(source)
    with _explained(device), fetching(source, device) as fetcher:
        offer, wanted = _fetch(fetcher, source, offer, device)
        with writing(device) as writer:
            held = _held_by(device) or intact_work(writer)  # Which names any work that is lost.
            fetcher.move_in(writer, offer, wanted)
            before = _readable_id(held)
            if not (held and _has_taken(held, offer) and not _damaged(device, held.manifest)):
                fetcher.move_in(writer, offer, set(offer.manifest.files.values()) - set(wanted))
                try:
                    _switch(writer, offer, before)
                except BundleError as error:
                    raise BundleError(f"The model of {source.name} is refused. {error}") from error
            elif wanted:  # The new manifest tells a client that could not load to try again.
                commit(writer, held.manifest, published_at=held.published_at)
            else:  # The last update may have been killed before this.
                tidy_cache(held, learn(held))
            after = model_id(BundleFolder.open(device))
    if not held:  # A mistyped folder would otherwise pass for the device's.
        logger.warning("%s held no model, and is now a device's folder", device)
    fetched = {"files": fetcher.files, "bytes": fetcher.bytes}
    return {"model": after, "changed": after != before, **fetched}


def roll_back(device: Path) -> dict[str, Any]:
    """As `Bundle.rollback`."""
    BundleFolder.open(device)
    with _explained(device), writing(device) as writer:
        held = _held_by(device)
        if not (held and held.history.former):
            raise BundleError(
                f"{device} has no former model: it was never updated, or is rolled back already"
            )
        before = _readable_id(held)
        _try_out(BundleFolder(device, held.history.former))
        after = model_id(commit(writer, held.history.former, History()))
    return {"model": after, "changed": after != before, "files": 0, "bytes": 0}


def _held_by(device: Path) -> BundleFolder | None:
    """Raises unless the folder can take a device's model."""
    held = check_destination(device)
    if held and held.has("cloud"):
        raise ValueError(
            f"{device} is a full bundle, whose cloud weights an update would remove. Update a "
            "device copy, or a new folder"
        )
    return held


def _offer_of(source: Source) -> Offer:
    """A taught folder on this machine first gets back whatever its cache has lost."""
    if source.folder and (source.folder / DATABASE).exists():
        with suppress(OSError), writing(source.folder):  # It may be read-only.
            tidy_cache(bundle := BundleFolder.open(source.folder), learn(bundle))
    return source.offer()


def _fetch(
    fetcher: Fetcher, source: Source, offer: Offer, device: Path, restarts: int = _RESTARTS
) -> tuple[Offer, list[StoredFile]]:
    """What the source offers by the end, and those of its files that the device needs."""
    held, wanted = _held_by(device), list(offer.manifest.files.values())
    if held and _has_taken(held, offer):
        damaged = _damaged(device, held.manifest)
        wanted = damaged if set(damaged) <= set(wanted) else wanted
    try:
        fetcher.fetch(offer, wanted)
    except TransferError as error:
        latest = offer
        with suppress(TransferError, BundleError):
            latest = source.offer() if restarts else offer
        if latest == offer:
            raise error
        logger.info("%s has changed meanwhile, so its latest model is taken", source.name)
        return _fetch(fetcher, source, latest, device, restarts - 1)
    return offer, wanted


def _has_taken(held: BundleFolder, offer: Offer) -> bool:
    """If so, what the device has calibrated or removed since then stays."""
    return held.history.source in {offer.id, offer.released_id} - {None}


def _switch(writer: Writer, offer: Offer, id_before: str | None) -> None:
    """Makes the offered model, whose files are in the folder, the device's."""
    held, former = writer.held, writer.history.former
    writer.recall_forgotten(BundleFolder(writer.folder, offer.manifest), offer.released_id)
    manifest = with_kept_work(writer, offer.manifest, held and intact_work(writer), [])
    _try_out(new := BundleFolder(writer.folder, manifest))
    if held and held.manifest == manifest:
        return
    if held and not _has_taken(held, offer) and model_id(new) != id_before:
        if _damaged(writer.folder, held.manifest):
            logger.warning("The model that is replaced is damaged, and is not kept for a rollback")
        else:
            former = held.manifest
    commit(writer, manifest, History(offer.id, former))


def _try_out(bundle: BundleFolder) -> None:
    """Has the networks learn the lessons, and runs a frame on each, as a client would."""
    try:
        check_limits(labels=len(bundle.lessons.labels), lessons=len(bundle.lessons.lessons))
        learn(bundle)
        model = Model(bundle, Rules())
        for runtime in usable_runtimes(bundle):
            _run_frames(model, runtime)
    except (OSError, BundleError):
        raise
    except Exception as error:  # Each runtime refuses a file with errors of its own.
        raise BundleError(f"The model does not run on this device: {error!r}") from error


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


def _damaged(folder: Path, manifest: Manifest) -> list[StoredFile]:
    return [file for file in manifest.files.values() if not is_intact(folder, file)]


def _readable_id(bundle: BundleFolder | None) -> str | None:
    with suppress(BundleError):
        return model_id(bundle) if bundle else None
    return None
