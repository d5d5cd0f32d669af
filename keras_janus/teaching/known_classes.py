"""The features of a classifier's own classes, against which lessons are weighed."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from keras_janus.bundle.decoded import DecodedImage
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.writing import npz
from keras_janus.core.network import Network
from keras_janus.core.photo_record import unit
from keras_janus.core.plan import Level
from keras_janus.teaching.learning import open_pool, read_heads

logger = logging.getLogger("keras_janus")

_PHOTOS_A_CLASS = 32


class KnownPhoto(NamedTuple):
    """Without a `label`, an answer gives its class. A `fresh` one was not trained on."""

    path: Path
    label: int | None
    fresh: bool = True


def lacking_class_features(bundle: BundleFolder) -> list[Network]:
    """The networks that keep a teachable classifier from using its lessons at every level."""
    if not bundle.class_features_id(bundle.manifest.model):
        return []
    return [x for x in bundle.manifest.weight_sets if not bundle.can_learn(x)]


def class_features(
    bundle: BundleFolder,
    networks: Sequence[Network],
    photos: Sequence[KnownPhoto],
    recorded: Iterable[int] = (),
) -> dict[Network, bytes]:
    """An `.npz` file of what each of `networks` sees in `photos`, if its file gives features.

    Where there are lessons, the model judges the unlabelled photos, which may show a taught class.
    The photos whose ids are `recorded` count as trained on from then on.
    """
    if not networks:
        return {}
    manifest, model = bundle.manifest, bundle.manifest.model
    unlabelled = any(photo.label is None for photo in photos)
    judge = read_heads(bundle) if unlabelled and bundle.lessons.lessons else None
    pool = open_pool(bundle, [model, *networks] if judge else networks)

    def run(photo: KnownPhoto) -> list[tuple[Network, np.ndarray, int, bool]]:
        try:
            shot = DecodedImage(photo.path, manifest)
        except ValueError as error:
            logger.warning("Skipped. %s", error)
            return []
        with pool.borrowed() as engine:
            if judge and photo.label is None:
                seen = engine.run(shot.frame(model), model.schedule)
                answer = judge.answer(Level.unmeasured(model), seen)
                if (index := int(answer.logits.argmax())) >= manifest.num_outputs:
                    return []
                photo = photo._replace(label=index)
            outputs = {x: engine.run(shot.frame(x), x.schedule, network=x.name) for x in networks}
        return [
            (network, unit(x.features), label, photo.fresh)
            for network, x in outputs.items()
            if x.features is not None
            for label in [int(x.values.argmax()) if photo.label is None else photo.label]
        ]

    chosen = _enough_of(photos, manifest.num_outputs)
    found = [row for rows in pool.map(run, chosen, "Learning the classes") for row in rows]
    files = {}
    for network in networks:
        if rows := [row[1:] for row in found if row[0] is network]:
            columns = map(np.array, zip(*rows, strict=True))
            arrays = dict(zip(("rows", "classes", "held_out"), columns, strict=True))
            files[network] = npz(arrays | {"photos": np.array(sorted(recorded), np.int64)})
    return files


def _enough_of(photos: Sequence[KnownPhoto], classes: int) -> list[KnownPhoto]:
    """The first of each class, of the fresh photos and of the others."""
    taken, chosen = Counter[tuple[int | None, bool]](), []
    for photo in photos:
        taken[photo[1:]] += 1
        if taken[photo[1:]] <= _PHOTOS_A_CLASS * (classes if photo.label is None else 1):
            chosen.append(photo)
    return chosen
