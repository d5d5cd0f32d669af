"""From photos to a bundle that runs a cascade: exporting both of its networks."""

import dataclasses
from pathlib import Path

from keras_janus.bundle.calibration import recover_calibration, with_calibration
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.replacing import allow_loss
from keras_janus.bundle.writing import updating
from keras_janus.core.network import Origin
from keras_janus.core.plan import Level
from keras_janus.export.bundles import export_bundle, load_model
from keras_janus.export.networks import Model, weights_hash, with_networks
from keras_janus.models.frozen import as_features
from keras_janus.models.loading import Source
from keras_janus.models.variants import as_vit
from keras_janus.teaching.learning import commit
from keras_janus.training.storing import free_memory, separate_level


def export_large(folder: Path, source: Source, *, labelled: bool, replace: bool) -> BundleFolder:
    """Raises before the export unless either the model or `labelled` photos give the classes."""
    model = as_vit(load_model(str(source)) if isinstance(source, str | Path) else source)
    if len(model.image_shape) != 3:
        raise ValueError(f"`model` must take single images. Received: {source}, a video model")
    if labelled == (model.output_kind != "embedding"):
        raise ValueError(
            "An embedding model learns its classes from `images`, and a classifier needs "
            f"`unlabelled` alone. Received: {'a classifier' if labelled else 'an embedding model'}"
        )
    export_bundle(model, folder, replace=replace)
    del model
    free_memory()
    return BundleFolder.open(folder)


def check_frozen(held: BundleFolder, model: Model, *, replace: bool) -> None:
    """Raises if the folder has another frozen network, unless it may be replaced."""
    old = held.manifest.frozen
    if old and old.weights_hash != weights_hash(as_features(model)):
        lost = [f"the network {old}"]
        lost += [f"{len(held.unlabelled)} unlabelled photos"] * bool(len(held.unlabelled))
        allow_loss(held, lost, allowed=replace)


def add_frozen(bundle: BundleFolder, model: Model, source: Source) -> Level:
    """Stores `model`, which was loaded from `source`, as the bundle's one frozen network."""
    features = as_features(model)
    new = separate_level(bundle.manifest, Origin.FROZEN, features, source).network
    level = Level.unmeasured(new := dataclasses.replace(new, weights_hash=weights_hash(features)))
    with updating(bundle) as (writer, manifest):
        before = BundleFolder(bundle.folder, manifest)
        gone = [x for x in manifest.networks if x is manifest.frozen or x.role == new.role]
        others = [f"the network {x}" for x in gone if x is not manifest.frozen]
        if others:
            raise ValueError(f"{bundle.folder} has {others[0]} already: first `remove` it")
        calibration = recover_calibration(before).only(lambda network: network not in gone)
        manifest = with_networks(writer, manifest.without(gone.__contains__), {new: features})
        commit(writer, with_calibration(writer, manifest, calibration.plus([level])))
    return level
