"""Writing a bundle, and adding to one."""

import dataclasses
import hashlib
import json
import logging
import os
from pathlib import Path

import keras
import msgspec
import numpy as np

from keras_janus.bundle.calibration import MEASUREMENT_ROLES, with_borrowed_figures
from keras_janus.bundle.device import check_device_folder
from keras_janus.bundle.folder import BundleFolder, History
from keras_janus.bundle.manifest import LESSONS_ROLE, Manifest, StoredFile, is_lessons_role
from keras_janus.bundle.replacing import (
    allow_loss,
    intact_work,
    lost_work,
    staying_networks,
    with_kept_work,
)
from keras_janus.bundle.writing import Writer, npz, updating, writing
from keras_janus.core.defaults import family_of
from keras_janus.core.network import Network, Origin
from keras_janus.export import checks
from keras_janus.export.networks import network_of, with_converted
from keras_janus.export.stages import check_runtime, store_stages
from keras_janus.models.classifier import Classifier
from keras_janus.models.copying import in_float32
from keras_janus.models.loading import load_file, recipe_fields
from keras_janus.models.variants import as_vit, prune, resized
from keras_janus.models.vit import ViT, architecture_of
from keras_janus.runtime.registry import DEFAULT_RUNTIME, RUNTIMES
from keras_janus.teaching.copying import commit_copy, with_lessons_of, write_device_copy
from keras_janus.teaching.learning import commit

logger = logging.getLogger("keras_janus")

# The sides of the lower resolutions that calibration may try: 192 and 160 pixels for 224.
_LOWER_SIDES = (6 / 7, 5 / 7)


def load_model(
    source: str, prompts: dict[str, list[str]] | None = None, preprocessing: str | None = None
) -> keras.Model:
    """Loads a `.keras` file, a bundle's model, a checkpoint folder or a hub id."""
    if preprocessing:
        vit = as_vit(load_model(source, prompts))
        fields, bgr = recipe_fields(preprocessing, vit.image_shape[-1])
        if bgr:
            raise ValueError(f"A ViT takes RGB. Received: preprocessing={preprocessing!r}")
        return ViT.from_keras(vit, preprocessing=fields)
    logger.info("Loading %s", source)
    if BundleFolder.is_at(source):
        source = str(BundleFolder.open(source).file("cloud"))
    if (model := load_file(source)) is None:
        return ViT.from_preset(source, prompts=prompts)
    if prompts:
        raise ValueError(
            f"Prompts need a SigLIP or CLIP checkpoint's text tower. Received: {source}"
        )
    return model.model if isinstance(model, Classifier) else model


def export_bundle(
    model: keras.Model,
    path: str | os.PathLike[str],
    quantize: str | None = "int8",
    *,
    device_out: str | os.PathLike[str] | None = None,
    runtime: str = DEFAULT_RUNTIME,
    replace: bool = False,
) -> Path:
    """Writes the folder from which `Client` and `keras-janus serve` run every plan.

    A bundle already at `path` stays usable until the new one is complete and has matched Keras.
    Its own lessons stay. If the model and its schedule are the same, so do its other networks, and
    at the same precision its calibration too.

    Args:
        model: A ViT. If it is pruned, its schedule is the bundle's default.
        path: The folder to write.
        quantize: The edge's weights: "int8", or None for float32. The cloud's stay float32.
        device_out: A folder for a copy that a device without TensorFlow can install.
        runtime: "onnx" adds a file for ONNX Runtime to LiteRT's. It needs the `onnx` extra.
        replace: Allows the loss of networks or of a calibration that the folder holds.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     bundle = export_bundle(ViT((16, 16, 3), 4, 1, 1, 8, num_classes=2), folder)
    ...     sorted(path.suffix for path in bundle.glob("[a-z]*"))
    ['.json', '.keras', '.tflite']
    """
    folder, vit = Path(path), as_vit(model)
    if device_out is not None:
        check_device_folder(folder, Path(device_out))
    bundle = write_bundle(vit, folder, quantize, runtime, may_replace=replace)
    if device_out is not None:
        write_device_copy(bundle, Path(device_out))
    return folder


def write_bundle(
    vit: ViT,
    folder: Path,
    quantize: str | None,
    runtime: str,
    source: BundleFolder | None = None,
    *,
    may_replace: bool = False,
) -> BundleFolder:
    """As `export_bundle`. Networks and lessons come along from `source`, of the same model."""
    runtimes = dict.fromkeys([DEFAULT_RUNTIME, check_runtime(runtime)])
    checks.check_exportable(vit, quantize)
    vit = prune(in_float32(vit))  # A view of the same weights, with no optimizer to be saved.
    models = {None: vit, **_lower_resolutions(vit)}
    manifest = _manifest_of(models, quantize)
    with writing(folder) as writer:
        held = intact_work(writer)
        alike = [x for x in (held, source) if x and _same_at_any_precision(x.manifest, manifest)]
        allow_loss(held, _lost_by_export(held, manifest, source), allowed=may_replace)
        for name in runtimes:
            stages = store_stages(writer, name, RUNTIMES[name].role, models, quantize)
            manifest = manifest.plus((), stages)
        manifest = manifest.plus((), _keras_files(writer, manifest, vit))
        for other in alike:
            manifest = with_converted(writer, manifest, other)
        manifest = with_kept_work(writer, manifest, held, staying_networks(held, manifest))
        if alike and not any(role in manifest.files for role in MEASUREMENT_ROLES):
            manifest = with_borrowed_figures(writer, manifest, alike[-1])
        if source:
            return commit_copy(writer, with_lessons_of(writer, manifest, source), source)
        manifest = _with_published_lessons(writer, manifest, held) if held else manifest
        return commit(writer, manifest, History(None, writer.history.former))


def _manifest_of(models: dict[str | None, ViT], quantize: str | None) -> Manifest:
    """Of the model and its lower resolutions, with no files yet."""
    vit, architecture = models[None], architecture_of(models[None])
    shapes = vit.image_shape, vit.preprocessing, vit.geometry, vit.schedule, vit.geometry
    manifest = Manifest(
        model_hash=model_hash(vit),
        architecture=architecture,
        networks=(Network(None, Origin.EXPORTED, *shapes, family_of(architecture)),),
        labels=tuple(vit.labels) if vit.labels else None,
        num_outputs=vit.output_shape[-1],
        quantize=quantize,
        files={},
        output_kind=vit.output_kind,
    )
    sizes = (network_of(manifest, name, Origin.RESIZED, x) for name, x in models.items() if name)
    return manifest.plus((dataclasses.replace(x, schedule=x.unpruned) for x in sizes), {})


def _same_at_any_precision(old: Manifest, new: Manifest) -> bool:
    return dataclasses.replace(old, quantize=new.quantize).same_model(new)


def _lost_by_export(
    held: BundleFolder | None, new: Manifest, source: BundleFolder | None
) -> list[str]:
    """At another precision, a network stays only if it can be converted from Keras weights."""
    if held is None:
        return []
    staying = staying_networks(held, new)
    if _same_at_any_precision(held.manifest, new):
        staying += [x for x in held.manifest.networks if held.has(x.keras_role)]
    brought = {x.role: x for x in source.manifest.networks} if source else {}
    staying = [network for network in staying if brought.get(network.role, network) == network]
    lost = lost_work(held, BundleFolder(held.folder, new), staying)
    if not (source or held.manifest.same_model(new)):
        stranded = held.without_pictures(held.lessons.lessons)
        lost += [f"{len(stranded)} lessons whose pictures are elsewhere"] * bool(stranded)
    return lost


def _keras_files(writer: Writer, manifest: Manifest, vit: ViT) -> dict[str, StoredFile]:
    """The Keras model, and what it carries of its training."""
    files = {"cloud": writer.store("cloud", ".keras", vit.save)}
    files |= writer.store_photos(manifest.model, vit.photo_record)
    found = vit._class_features
    if found and found.model_hash == manifest.model_hash:
        arrays = {name: x for name, x in vars(found).items() if name != "model_hash"}
        files |= writer.store_bytes(manifest.model.classes_role, ".npz", npz(arrays))
    elif found:
        logger.warning("The model has changed since `finetune`, so `teach` will need `--known`")
    return files


def _with_published_lessons(writer: Writer, new: Manifest, held: BundleFolder) -> Manifest:
    """Those that the folder got from another, if the new model can learn them."""
    if held.manifest.same_model(new):
        return new.plus((), held.manifest.only_files(is_lessons_role).files)
    lessons = held.published.without(held.without_pictures(held.published.lessons))
    if not lessons.lessons:
        return new
    return new.plus((), writer.store_bytes(LESSONS_ROLE, ".json", msgspec.json.encode(lessons)))


def add_runtime(bundle: BundleFolder, runtime: str) -> BundleFolder:
    """Adds a runtime's files, made from the bundle's own Keras models. The rest stays as it is."""
    role = RUNTIMES[check_runtime(runtime)].role
    if bundle.has(role):
        return bundle
    vit, names = load_model(str(bundle.folder)), [x.name for x in bundle.manifest.networks]
    models = {None: vit, **{k: x for k, x in _lower_resolutions(vit).items() if k in names}}
    with updating(bundle) as (writer, manifest):
        former = BundleFolder(bundle.folder, manifest)
        manifest = manifest.plus((), store_stages(writer, runtime, role, models, manifest.quantize))
        return commit(writer, with_converted(writer, manifest, former))


def model_hash(model: ViT) -> str:
    description = [architecture_of(model), model.preprocessing.get_config()]
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for weight in model.weights:
        digest.update(np.ascontiguousarray(keras.ops.convert_to_numpy(weight), "<f4").data)
    return digest.hexdigest()


def _lower_resolutions(model: ViT) -> dict[str | None, ViT]:
    """The same blocks on smaller images. Each adds only an embedding to the file."""
    config = model.config
    if len(config.image_shape) == 4 or config.pooling == "flatten":
        return {}
    grids = {tuple(round(side * count) for count in config.grid) for side in _LOWER_SIDES}
    sizes = [[config.patch_size * n for n in grid] for grid in sorted(grids - {config.grid})]
    return {
        f"{h}x{w}": resized(model, (h, w), share=True, sharpen=True) for h, w in reversed(sizes)
    }
