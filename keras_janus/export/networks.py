"""Storing the networks that have weights of their own: students, and those that were added."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.manifest import Manifest, StoredFile
from keras_janus.bundle.writing import Writer
from keras_janus.core.network import Network, Origin
from keras_janus.core.photo_record import PhotoRecord
from keras_janus.export.conversion import serialize_whole
from keras_janus.export.stages import store_stages
from keras_janus.models.classifier import Classifier, load_keras_file, save_classifier
from keras_janus.models.variants import resized
from keras_janus.models.vit import ViT
from keras_janus.runtime.registry import DEFAULT_RUNTIME, RUNTIMES, is_installed

logger = logging.getLogger("keras_janus")

Model = ViT | Classifier


def network_of(
    manifest: Manifest, name: str, origin: Origin, model: Model, source: str | None = None
) -> Network:
    """The record of `model` as one of this bundle's networks."""
    like = replace(manifest.model, name=name, origin=origin, image_shape=model.image_shape)
    if isinstance(model, ViT):
        like = replace(like, geometry=model.geometry, schedule=model.schedule)
    else:
        like = replace(like, geometry=None, schedule=like.unpruned)
        like = replace(like, multiply_adds=model.multiply_adds)
    if not like.is_separate:
        return like
    return replace(like, preprocessing=model.preprocessing, family=Network.family, source=source)


def with_networks(
    writer: Writer,
    manifest: Manifest,
    models: Mapping[Network, Model],
    photos: PhotoRecord | None = None,
) -> Manifest:
    """Stores networks that share one file, in the place of any that had its role."""
    first = next(iter(models))
    files = _runtime_files(writer, manifest, models) | writer.store_photos(first, photos)
    for network, model in models.items():
        save = model.save if isinstance(model, ViT) else partial(save_classifier, model)
        files[network.keras_role] = writer.store(network.keras_role, ".keras", save)
    return _in_place_of_role(manifest, list(models), files)


def with_converted(writer: Writer, manifest: Manifest, source: BundleFolder) -> Manifest:
    """`manifest` with the networks of `source`, a bundle of the same model, in its own precision
    and on its runtimes. One without Keras weights is left out, and intact files are used again.
    """
    theirs, in_place = source.manifest, source.folder.resolve() == writer.folder.resolve()
    own = [x for x in theirs.networks if x.has_own_weights and source.has(x.keras_role)]
    for role in dict.fromkeys(network.role for network in own):
        group = [network for network in own if network.role == role]
        wanted = {RUNTIMES[name].role_of(group[0]) for name in _runtimes(manifest, group[0])}
        if in_place and theirs.quantize == manifest.quantize and all(map(source.has, wanted)):
            continue
        files = _runtime_files(writer, manifest, {x: keras_model(source, x) for x in group})
        for kept in filter(source.has, [group[0].photos_role, *(x.keras_role for x in group)]):
            files[kept] = theirs.files[kept] if in_place else writer.copy(source, kept)
        manifest = _in_place_of_role(manifest, group, files)
    for network in filter(source.class_features_id, theirs.weight_sets):
        if network in manifest.networks:
            features = source.class_features(network)
            manifest = manifest.plus((), writer.store_bytes(network.classes_role, ".npz", features))
    return manifest


def keras_model(bundle: BundleFolder, network: Network) -> Any:
    """A `ViT` for a network with tokens, and otherwise a `Classifier`."""
    model = load_keras_file(bundle.file(network.keras_role))
    if network.origin is Origin.RESIZED and isinstance(model, ViT):
        return resized(model, network.image_shape[-3:-1], share=True, sharpen=True)
    return model


def weights_hash(model: Model) -> str:
    """Of its preprocessing and its float32 weights. A bundle stores that of its frozen network."""
    digest = hashlib.sha256(str(model.preprocessing.get_config()).encode())
    for weight in (model.model if isinstance(model, Classifier) else model).get_weights():
        digest.update(np.ascontiguousarray(weight, "<f4").data)
    return digest.hexdigest()


def _in_place_of_role(
    manifest: Manifest, networks: list[Network], files: dict[str, StoredFile]
) -> Manifest:
    return manifest.without(lambda x: x.role == networks[0].role).plus(networks, files)


def _runtimes(manifest: Manifest, network: Network) -> list[str]:
    held = [name for name, x in RUNTIMES.items() if x.role in manifest.files and is_installed(name)]
    return held if network.geometry else [DEFAULT_RUNTIME]


def _runtime_files(
    writer: Writer, manifest: Manifest, models: Mapping[Network, Model]
) -> dict[str, StoredFile]:
    first, model = next(iter(models.items()))
    if isinstance(model, Classifier):
        logger.info("Writing the file of %s, and checking it against Keras", first)
        return writer.store_bytes(first.role, ".tflite", serialize_whole(model, manifest.quantize))
    files: dict[str, StoredFile] = {}
    vits = {network.name: x for network, x in models.items() if isinstance(x, ViT)}
    for name in _runtimes(manifest, first):
        files |= store_stages(writer, name, RUNTIMES[name].role_of(first), vits, manifest.quantize)
    return files
