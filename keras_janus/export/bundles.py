"""Writing a bundle, and adding to one."""

import hashlib
import json
import logging
import os
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

from keras_janus.bundle.arrays import store_arrays
from keras_janus.bundle.calibration import MEASUREMENT_ROLES
from keras_janus.bundle.device import check_device_folder, write_device_copy
from keras_janus.bundle.folder import BundleFolder
from keras_janus.bundle.keeping import intact_part, with_borrowed_figures, with_survivors
from keras_janus.bundle.lessons import TAUGHT
from keras_janus.bundle.manifest import Manifest, kind_of_role
from keras_janus.bundle.photos import store_photos
from keras_janus.bundle.writing import Writer, check_destination, updating, writing
from keras_janus.core.network import Network, Origin
from keras_janus.core.priors import family_of
from keras_janus.export import checks
from keras_janus.export.networks import network_of, with_converted
from keras_janus.export.precision import in_float32
from keras_janus.export.stage_files import check_runtime, store_stages
from keras_janus.runtime.registry import DEFAULT_RUNTIME, RUNTIMES
from keras_janus.teaching.learning import learned, with_heads
from keras_janus.vit.model import ViT, architecture_of
from keras_janus.vit.splitting import as_vit, prune
from keras_janus.vit.variants import resized

logger = logging.getLogger("keras_janus")

# The sides of the lower resolutions that calibration may try: 192 and 160 pixels for 224.
_LOWER_SIDES = (6 / 7, 5 / 7)


def load_model(source: str, prompts: dict[str, list[str]] | None = None) -> keras.Model:
    """Loads a `.keras` file, a bundle's model, a checkpoint folder or a hub id."""
    logger.info("Loading %s", source)
    if BundleFolder.is_at(source):
        source = str(BundleFolder.open(source).file("cloud"))
    if not source.lower().endswith(".keras"):
        return ViT.from_preset(source, prompts=prompts)
    if prompts:
        raise ValueError(
            f"Prompts need a SigLIP or CLIP checkpoint's text tower. Received: {source}"
        )
    try:
        return keras.saving.load_model(source, compile=False)
    except Exception as error:  # A foreign or damaged archive fails in many ways.
        cause = str(error).split("\n")[0] if Path(source).exists() else "there is no such file"
        raise ValueError(f"Cannot load {source}: {cause}") from error


def export_bundle(
    model: keras.Model,
    path: str | os.PathLike[str],
    quantize: str | None = "int8",
    *,
    device_out: str | os.PathLike[str] | None = None,
    runtime: str = DEFAULT_RUNTIME,
) -> Path:
    """Writes the folder from which `Client` and `keras-janus serve` run every plan.

    A bundle already at `path` stays usable until the new one is complete and has matched Keras.
    If the model and its schedule are the same, its other networks are kept, and at the same
    precision its calibration too. A warning names whatever goes.

    Args:
        model: A ViT. If it is pruned, its schedule is the bundle's default.
        path: The folder to write.
        quantize: The edge's weights: "int8", or None for float32. The cloud's stay float32.
        device_out: A folder for a copy that a device without TensorFlow can install.
        runtime: "onnx" adds a file for ONNX Runtime to LiteRT's. It needs the `onnx` extra.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     bundle = export_bundle(ViT((16, 16, 3), 4, 1, 1, 8, num_classes=2), folder)
    ...     sorted(path.suffix for path in bundle.glob("[a-z]*"))
    ['.json', '.keras', '.tflite']
    """
    folder, vit = Path(path), as_vit(model)
    if device_out is not None:
        check_device_folder(folder, Path(device_out))
    bundle = write_bundle(vit, folder, quantize, runtime)
    if device_out is not None:
        write_device_copy(bundle, Path(device_out))
        learned(BundleFolder.open(device_out))
    return folder


def write_bundle(
    vit: ViT, folder: Path, quantize: str | None, runtime: str, source: BundleFolder | None = None
) -> BundleFolder:
    """As `export_bundle`. Networks and lessons come along from `source`, of the same model."""
    runtimes = dict.fromkeys([DEFAULT_RUNTIME, check_runtime(runtime)])
    checks.check_exportable(vit, quantize)
    check_destination(folder)
    vit = prune(in_float32(vit))  # A view of the same weights, with no optimizer to be saved.
    smaller, architecture = _lower_resolutions(vit), architecture_of(vit)
    shapes = vit.image_shape, vit.preprocessing, vit.geometry, vit.schedule, vit.geometry
    model = Network(None, Origin.EXPORTED, *shapes, family_of(architecture))
    with writing(folder) as writer:
        former, files = intact_part(folder), store_photos(writer, model, vit.photo_record)
        for name in runtimes:
            models = {None: vit, **smaller}
            files |= store_stages(writer, name, RUNTIMES[name].role, models, quantize)
        manifest = Manifest(
            model_hash=model_hash(vit),
            architecture=architecture,
            networks=(model,),
            labels=tuple(vit.labels) if vit.labels else None,
            num_outputs=vit.output_shape[-1],
            quantize=quantize,
            files=files | {"cloud": writer.store("cloud", ".keras", vit.save)},
            output_kind=vit.output_kind,
            model_version=vit.get_config()["format_version"],
        )
        sizes = (network_of(manifest, str(k), Origin.RESIZED, x) for k, x in smaller.items())
        manifest = manifest.plus((replace(x, schedule=x.unpruned) for x in sizes), {})
        manifest = _with_teaching(writer, manifest, vit, source)
        alike = [
            other
            for other in filter(None, (former, source))
            if replace(other.manifest, quantize=quantize).same_model(manifest)
        ]
        for other in alike:
            manifest = with_converted(writer, manifest, other)
        manifest = with_survivors(writer, manifest, former, copied=source is not None)
        if alike and not any(role in manifest.files for role in MEASUREMENT_ROLES):
            manifest = with_borrowed_figures(writer, manifest, alike[-1])
        return writer.commit(with_heads(writer, manifest))


def _with_teaching(
    writer: Writer, manifest: Manifest, vit: ViT, source: BundleFolder | None
) -> Manifest:
    """With the features of the model's own classes, and the lessons of `source`."""
    role, found = manifest.model.classes_role, vit._class_features
    if found and found.model_hash == manifest.model_hash:
        arrays = {name: x for name, x in vars(found).items() if name != "model_hash"}
        manifest = manifest.plus((), store_arrays(writer, role, arrays))
    elif found:
        logger.warning("The model has changed since `finetune`, so `teach` will need `--known`")
    if source is None:
        return manifest
    kept = [x for x in source.manifest.files if x == role or kind_of_role(x) in TAUGHT]
    return manifest.plus((), {x: writer.copy(source, x) for x in kept})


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
        return writer.commit(with_converted(writer, manifest, former))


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
