"""What training settles before Keras is loaded, so that a mistake is named at once.

That is a data set's classes and held-out photos, a new network's name, and a smaller copy's shape.
"""

import logging
import math
import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from keras_janus.core.checks import is_number
from keras_janus.core.config import ViTConfig
from keras_janus.core.defaults import family_of, least_cost, schedule_for_cost
from keras_janus.core.geometry import Geometry
from keras_janus.core.network import Network, Origin
from keras_janus.core.photo_record import PhotoRecord
from keras_janus.core.schedule import Schedule, capped, relative_cost
from keras_janus.datasets.data_set import DataSet, check_labelled, read_data_set
from keras_janus.datasets.entries import Entry
from keras_janus.datasets.selection import Selection

if TYPE_CHECKING:
    from keras_janus.models.loading import Source

logger = logging.getLogger("keras_janus")

_MOST_SHOWN = 12
_MOST_MEASURED = 1000  # A larger validation split would take the time meant for training.


def read_labelled(
    images: str | os.PathLike[str],
    validation: str | os.PathLike[str] | None = None,
    *,
    file_column: str | None = None,
    label_column: str | None = None,
) -> DataSet:
    """A set with two or more classes, whose validation split is `validation` if that is given."""
    data = read_data_set(images, file_column=file_column, label_column=label_column)
    _check(data)
    if len(labels := data.classes) < 2:
        raise ValueError(
            f"{images} must have two or more classes{' in its train split' * bool(data.splits)}. "
            f"Received: {labels}"
        )
    photos = list(data.photos)
    if validation is not None:
        other = read_data_set(validation, file_column=file_column, label_column=label_column)
        photos = [replace(x, split=x.split or "train") for x in photos if x.split != "val"]
        photos += _validation(data, other)
    spellings = {_folded(label): label for label in labels}
    for place, entry in enumerate(photos):
        if entry.label and entry.split in ("val", "test"):
            photos[place] = replace(entry, label=spellings.get(_folded(entry.label), entry.label))
    if strays := sorted({x.label for x in photos if x.label and x.split == "val"} - set(labels)):
        where = validation or f"The validation split of {images}"
        raise ValueError(f"{where} has classes that no training image has: {strays[:5]}")
    if bare := [x.name for x in photos if not x.label and x.split in (None, "train", "val")]:
        logger.warning("Skipped %d images with no label, such as %s", len(bare), bare[0])
    return replace(data, photos=tuple(photos))


def divide(
    data: DataSet, record: PhotoRecord | None = None, tell: Callable[[str], None] = logger.info
) -> Selection:
    """What to train on and to hold out, for a model whose earlier training `record` describes.

    The photos go through the classes in turns, so that any start of them has all. `tell` gets
    each line of what was understood, for the user to check.
    """
    labels, chosen = data.classes, data.select("training", record)
    several = _several_labels(labels, chosen)
    if several and not chosen.held_out:
        raise ValueError(f"The model gives a photo one class. Received: {several}")
    if not chosen.held_out:
        raise ValueError(
            f"Each of the {len(labels)} classes of {data.source} has one image, or only copies of "
            "one, so none can be held out. A class is the folder that holds its images, or a "
            "list's label"
        )
    if several:
        logger.warning("The model gives a photo one class, but there are %s", several)
    if chosen.copies:
        logger.warning(
            "%d images are copies of others, so the set is smaller than it looks", chosen.copies
        )
    for line in _summary(data, chosen):
        tell(line)
    if len(chosen.held_out) > _MOST_MEASURED:
        logger.info("Measuring on %d of the held-out images", _MOST_MEASURED)
    return replace(chosen, held_out=chosen.held_out[:_MOST_MEASURED])


def _check(data: DataSet) -> None:
    check_labelled(data)
    # Two spellings are likelier one class than two, and neither is guessed.
    spellings: dict[str, str] = {}
    for label in dict.fromkeys(x.label for x in data.photos if x.split in (None, "train")):
        if label and (other := spellings.setdefault(_folded(label), label)) != label:
            raise ValueError(
                f"{data.source} has both {other!r} and {label!r}: give a class one name"
            )


def _validation(data: DataSet, other: DataSet) -> list[Entry]:
    _check(other)
    split = next((name for name in ("val", "test") if name in other.splits), None)
    held_out = [replace(x, split="val") for x in other.photos if split in (None, x.split)]
    apart = {entry.path.resolve() for entry in held_out}
    training = (x.path for x in data.photos if x.split in (None, "train"))
    if shared := [path for path in training if path.resolve() in apart]:
        raise ValueError(
            f"{other.source} must hold other images than {data.source}. "
            f"Received {len(shared)} in both, such as {shared[0]}"
        )
    return held_out


def _folded(label: str) -> str:
    return label.strip().casefold()


def _several_labels(labels: list[str], chosen: Selection) -> str | None:
    """The signs of photos with more than one label, for a message."""
    given = defaultdict(list)
    for entry in chosen.photos + chosen.held_out:
        given[chosen.ids[entry.path]].append(entry)
    if several := [same for same in given.values() if len({x.label for x in same}) > 1]:
        example = " and ".join(f"{x.name} as {x.label!r}" for x in several[0][:3])
        return f"{len(several)} photos with more than one label, such as {example}"
    parts = {label: re.split(r"\s*[;,|]\s*", label) for label in labels}
    if joined := [x for x in labels if len(parts[x]) > 1 and parts.keys() & parts[x]]:
        return f"classes that look like more than one label, such as {joined[0]!r}"
    return None


def _summary(data: DataSet, chosen: Selection) -> list[str]:
    labels, counts = data.classes, Counter(entry.label for entry in chosen.photos)
    shown = ", ".join(f"{label} {counts[label]}" for label in labels[:_MOST_SHOWN])
    if len(labels) > _MOST_SHOWN:
        sizes, least = [counts[label] for label in labels], min(labels, key=counts.__getitem__)
        shown += f", ... From {min(sizes)} ({least}) to {max(sizes)}, "
        shown += f"median {statistics.median(sizes):g}"
    splits = ", ".join(f"{name} {count}" for name, count in sorted(data.splits.items()))
    copies = f"{chosen.copies} images repeat another, and stay on its side"
    return [
        f"{len(labels)} classes: {len(chosen.photos)} images to train on, "
        f"{len(chosen.held_out)} held out",
        f"To train on: {shown}",
        f"Splits: {splits or 'none, so a tenth of each class is held out'}",
        f"Copies: {copies if chosen.copies else 'none found'}",
    ]


def replaced_by_distill(networks: Sequence[Network], student: "Source | None") -> list[Network]:
    """Those of a bundle's `networks` that `distill` would replace, with this `student` or none.

    A stopped run has stored nothing, so the answer is the same when it is resumed.
    """
    if student is None:
        return [network for network in networks if network.origin is Origin.DISTILLED]
    name = network_name(networks, Origin.STUDENT, student)
    return [network for network in networks if network.name == name]


def source_name(source: "Source") -> str:
    """A hub id, a file's or a folder's name, or a model's. No path is stored in a bundle."""
    if not isinstance(source, str | os.PathLike):
        return source.name
    name = Path(source).resolve().name if Path(source).exists() else os.fspath(source)
    return name.encode(errors="replace").decode()


def network_name(networks: Sequence[Network], origin: Origin, source: "Source") -> str:
    """The name of a separate network from `source`, in a bundle that has `networks`."""
    stem = re.sub(r"(?i)\.keras$", "", source_name(source).rpartition("/")[2])
    name = re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")[:60] or "network"
    if origin is Origin.STUDENT:
        return f"student_{name}"
    taken = {str(network) for network in networks if not network.is_separate}
    return f"added_{name}" if name in taken else name


def check_cost(config: ViTConfig, cost: float) -> float:
    if config.pooling == "flatten":
        raise ValueError(
            "A head that flattens the tokens needs all of them, so it cannot be distilled. "
            "Received: pooling='flatten'"
        )
    if not is_number(cost) or not 0 < cost < 1:
        raise ValueError(f"`cost` must be above 0 and under 1. Received: cost={cost!r}")
    layout(config, cost)
    return float(cost)


def layout(config: ViTConfig, cost: float) -> tuple[tuple[int, int], Schedule]:
    """The input size and the schedule of a copy that costs at most `cost`.

    The MLPs keep their width: narrowing them loses more than merging does for the same work.
    """
    whole, unpruned = config.geometry, Schedule([0] * config.num_layers)
    merged = family_of(config.to_json()).merged
    # A shallow model has few blocks to merge in, and may need a lower resolution still.
    for zoom in np.linspace(min(math.sqrt(cost / merged), 1), 0, 50):
        height, width = (config.patch_size * max(round(zoom * n), 1) for n in config.grid)
        shape = (*config.image_shape[:-3], height, width, config.image_shape[-1])
        geometry = replace(config, image_shape=shape, resize_to=None).geometry
        share = min(cost / relative_cost(unpruned, geometry, whole), 1)
        if share >= least_cost(geometry):
            return (height, width), _in_few_merges(geometry, share)
    raise ValueError(f"This model cannot be made that cheap. Received: cost={cost!r}")


def _in_few_merges(geometry: Geometry, cost: float) -> Schedule:
    """The default schedule, but merging only in every other block where `cost` allows that.

    With a student's few tokens, a small merge takes more time than it saves.
    """
    for asked in np.linspace(cost, max(0.85 * cost, least_cost(geometry)), 50):
        usual = schedule_for_cost(geometry, float(asked))
        merges = np.zeros(geometry.num_layers, int)
        merges[::2] = np.diff(np.cumsum(usual.merge)[::2], prepend=0)
        schedule = capped(Schedule(merges, usual.drop, usual.method), geometry)
        if relative_cost(schedule, geometry) <= cost:
            return schedule
    return schedule_for_cost(geometry, cost)
