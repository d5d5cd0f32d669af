"""Replacing a device's model in one rename, and going back. Its own lessons stay as they are."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from keras_janus.bundle.fetching import Fetcher, fetching, is_intact
from keras_janus.bundle.folder import MANIFEST, BundleFolder, History
from keras_janus.bundle.lessons import CACHE, DATABASE, check_limits
from keras_janus.bundle.manifest import BundleError, Manifest, StoredFile, checksum
from keras_janus.bundle.replacing import intact_work, with_kept_work
from keras_janus.bundle.sources import Offer, Source, TransferError, open_source
from keras_janus.bundle.writing import Writer, check_destination, listed_names, writing
from keras_janus.core.http import shown_path
from keras_janus.edge.device import Model
from keras_janus.edge.options import Rules
from keras_janus.runtime.profiler import sample_pixels
from keras_janus.runtime.registry import open_engine, usable_runtimes
from keras_janus.teaching.heads import model_id
from keras_janus.teaching.learning import commit, learn, tidy_cache

logger = logging.getLogger("keras_janus")

PathLike = str | os.PathLike[str]
_RESTARTS = 2
_MOST_REJECTED = 100
_FORCE = "To install it all the same, give --force (`force=True`)"


def update_device(
    device: Path,
    location: PathLike,
    ca_file: PathLike | None = None,
    *,
    allow_http: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """As `Bundle.update`. The folder may also be empty, or have a damaged manifest."""
    if not (_held_by(device) or force or _is_for_a_device(device)):
        raise BundleError(
            "An update needs a device's folder, or an empty one: make a new device's with `mkdir` "
            f"first. Received: device={shown_path(device)!r}, which holds no model"
        )
    source = open_source(location, ca_file, allow_http)
    offer = _offer_of(source)
    with _changing(device), fetching(source, device) as fetcher:
        offer, wanted = _fetch(fetcher, source, offer, device, force)
        with writing(device) as writer:
            held = _held_by(device) or intact_work(writer)  # Which names any work that is lost.
            if not force:  # Again, since a rollback may have come meanwhile.
                _check_forward(held, offer, source)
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
    if not held:
        logger.warning("%s held no model, and is now a device's folder", device)
    fetched = {"files": fetcher.files, "bytes": fetcher.bytes}
    return {"model": after, "changed": after != before, **fetched}


def roll_back(device: Path) -> dict[str, Any]:
    """As `Bundle.rollback`."""
    if not device.exists():
        raise BundleError(f"There is no such folder. Received: device={shown_path(device)!r}")
    BundleFolder.open(device)
    with _changing(device), writing(device) as writer:
        held = _held_by(device)
        if not (held and held.history.former):
            raise BundleError(
                f"{device} has no former model: it was never updated, or is rolled back already"
            )
        before = _readable_id(held)
        _try_out(BundleFolder(device, held.history.former))
        past = held.history
        rejected = *past.rejected, past.source or checksum(held.manifest.to_json())
        history = History(published_at=past.published_at, rejected=rejected[-_MOST_REJECTED:])
        after = model_id(commit(writer, held.history.former, history))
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


def _is_for_a_device(folder: Path) -> bool:
    """Whether it is empty, or has what is left of a model. Any other may be mistyped."""
    traces = (MANIFEST, DATABASE, "edge-*.tflite", ".keras-janus*")
    if any(any(folder.glob(pattern)) for pattern in traces):
        return True
    return folder.is_dir() and all(path.name == "lost+found" for path in folder.glob("[!.]*"))


def _check_forward(held: BundleFolder | None, offer: Offer, source: Source) -> None:
    """A source of a release that did not order its publications is never too old."""
    if not held or _has_taken(held, offer) or held.manifest == offer.manifest:
        return
    if offer.ids.intersection(held.history.rejected):
        raise BundleError(
            f"{held.folder} was rolled back from the model of {source.name}. {_FORCE}"
        )
    theirs, ours = offer.published_at, held.history.published_at
    if theirs and ours and theirs < ours:
        raise BundleError(
            f"The model of {source.name}, of {_date(theirs)}, is older than the one of "
            f"{_date(ours)} that {held.folder} has taken: a cache may be stale. {_FORCE}"
        )


def _date(nanoseconds: int) -> str:
    return f"{datetime.fromtimestamp(nanoseconds / 1e9, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _offer_of(source: Source) -> Offer:
    """A taught folder on this machine first gets back whatever its cache has lost."""
    if source.folder and (source.folder / DATABASE).exists():
        with suppress(OSError), writing(source.folder):  # It may be read-only.
            tidy_cache(bundle := BundleFolder.open(source.folder), learn(bundle))
    return source.offer()


def _fetch(
    fetcher: Fetcher,
    source: Source,
    offer: Offer,
    device: Path,
    force: bool,
    restarts: int = _RESTARTS,
) -> tuple[Offer, list[StoredFile]]:
    """What the source offers by the end, and those of its files that the device needs."""
    held, wanted = _held_by(device), list(offer.manifest.files.values())
    if not force:
        _check_forward(held, offer, source)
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
        return _fetch(fetcher, source, latest, device, force, restarts - 1)
    return offer, wanted


def _has_taken(held: BundleFolder, offer: Offer) -> bool:
    """If so, what the device has calibrated or removed since then stays."""
    return held.history.source in offer.ids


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
    rejected = tuple(x for x in writer.history.rejected if x not in offer.ids)
    history = History(offer.id, former, offer.published_at or writer.history.published_at, rejected)
    commit(writer, manifest, history, offer.published_at)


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
        fits = network is model.manifest.frozen or outputs.values.shape == (count,)
        if not fits or not np.isfinite(outputs.values).all():
            raise BundleError(f"The network {network} does not give {count} finite values")
        model.read(level, outputs)


@contextmanager
def _changing(device: Path) -> Iterator[None]:
    """Names the folder in an error such as "No space left on device", and keeps it its owner's."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        told = f"Cannot update {device}: {error.strerror}"
        raise OSError(error.errno, told, error.filename) from error
    finally:
        if os.name == "posix" and os.geteuid() == 0:
            with suppress(OSError):  # A FAT memory card has no owners.
                _give_back(device)


def _give_back(device: Path) -> None:
    """Or what root has written would stop the service's user from teaching and updating."""
    owner, names = device.stat(), {MANIFEST, DATABASE, CACHE, *listed_names(device)}
    paths = [x for x in device.iterdir() if x.name in names or x.name.startswith(".keras-janus")]
    paths += [y for x in paths if x.is_dir() and not x.is_symlink() for y in x.iterdir()]
    for path in paths:
        status = path.lstat()
        if status.st_uid == 0 != owner.st_uid and (status.st_nlink == 1 or path.is_dir()):
            os.lchown(path, owner.st_uid, owner.st_gid)


def _damaged(folder: Path, manifest: Manifest) -> list[StoredFile]:
    return [file for file in manifest.files.values() if not is_intact(folder, file)]


def _readable_id(bundle: BundleFolder | None) -> str | None:
    with suppress(BundleError):
        return model_id(bundle) if bundle else None
    return None
