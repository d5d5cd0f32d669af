"""Writing a bundle, and adding to one."""

import hashlib
import importlib
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import keras
import numpy as np

from keras_janus.bundle.calibration import CALIBRATION_ROLES
from keras_janus.bundle.device import check_device_folder, write_device_copy
from keras_janus.bundle.folder import Bundle
from keras_janus.bundle.manifest import BundleError, Manifest, StoredFile, Variant
from keras_janus.bundle.writing import Writer, check_destination, updating, writing
from keras_janus.core.activations import Activations
from keras_janus.core.schedule import Schedule
from keras_janus.export import checks
from keras_janus.export.precision import in_float32
from keras_janus.export.stages import stage_functions
from keras_janus.runtime.engine import Engine
from keras_janus.runtime.registry import (
    DEFAULT_RUNTIME,
    RUNTIMES,
    check_name,
    weights_role,
)
from keras_janus.runtime.stages import NamedStages, embedding_stage
from keras_janus.vit.model import ViT, architecture_of
from keras_janus.vit.splitting import as_vit, prune
from keras_janus.vit.variants import resized

logger = logging.getLogger("keras_janus")

# The sides of the lower resolutions that calibration may try: 192 and 160 pixels for 224.
_LOWER_SIDES = (6 / 7, 5 / 7)


def load_model(source: str, prompts: dict[str, list[str]] | None = None) -> keras.Model:
    """Loads a `.keras` file, a bundle's model, a checkpoint folder or a hub id."""
    logger.info("Loading %s", source)
    if Bundle.is_at(source):
        source = str(Bundle.open(source).file("cloud"))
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
    Its calibration and distilled levels are kept if the model, its schedule and the precision are
    the same.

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
    runtimes = dict.fromkeys([DEFAULT_RUNTIME, check_runtime(runtime)])
    checks.check_exportable(vit, quantize)
    check_destination(folder)
    if device_out is not None:
        check_device_folder(folder, Path(device_out))
    vit = prune(in_float32(vit))  # A view of the same weights, with no optimizer to be saved.
    smaller = _lower_resolutions(vit)
    models: dict[str | None, ViT] = {None: vit}
    models.update(smaller.items())
    with writing(folder) as writer:
        files: dict[str, StoredFile] = {}
        for name in runtimes:
            files |= store_stages(writer, name, models, quantize)
        manifest = Manifest(
            model_hash=model_hash(vit),
            architecture=architecture_of(vit),
            geometry=vit.geometry,
            preprocessing=vit.preprocessing,
            schedule=vit.schedule,
            labels=tuple(vit.labels) if vit.labels else None,
            num_outputs=vit.output_shape[-1],
            quantize=quantize,
            files=files | {"cloud": writer.store("cloud", ".keras", vit.save)},
            output_kind=vit.output_kind,
            variants={name: Variant(x.image_shape, x.geometry) for name, x in smaller.items()},
            version=vit.get_config()["format_version"],
        )
        bundle = writer.commit(_with_survivors(folder, manifest))
    if device_out is not None:
        write_device_copy(bundle, Path(device_out))
    return folder


def add_runtime(bundle: Bundle, runtime: str) -> Bundle:
    """Adds a runtime's file, made from the bundle's own Keras model. The rest stays as it is."""
    manifest = bundle.manifest
    if bundle.has(RUNTIMES[check_runtime(runtime)].role):
        return bundle
    vit = load_model(str(bundle.folder))
    models: dict[str | None, ViT] = {None: vit}
    models.update((k, x) for k, x in _lower_resolutions(vit).items() if k in manifest.variants)
    with updating(bundle) as (writer, manifest):
        stored = store_stages(writer, runtime, models, manifest.quantize)
        return writer.commit(replace(manifest, files=manifest.files | stored))


def check_runtime(runtime: str) -> str:
    """Raises unless this installation can write and check that runtime's file."""
    check_name(runtime)
    try:
        RUNTIMES[runtime].release()
        importlib.import_module(f"keras_janus.export.{runtime}_writer")
    except ImportError as error:
        raise ImportError(
            f"Exporting for {runtime} needs keras-janus with its `{runtime}` extra: {error}"
        ) from error
    return runtime


def store_stages(
    writer: Writer, runtime: str, models: Mapping[str | None, ViT], quantize: str | None
) -> dict[str, StoredFile]:
    """Stores the files for `models`, by variant, once they have matched Keras. Gives them by role.

    They share their blocks and head. Without the model itself, under None, they are distilled.
    """
    chosen, first = RUNTIMES[runtime], next(iter(models.values()))
    functions = stage_functions(first, {embedding_stage(k): x for k, x in models.items()})
    serialize = importlib.import_module(f"keras_janus.export.{runtime}_writer").serialize
    role, files = chosen.role if None in models else chosen.distilled_role, {}

    def store_weights(data: bytearray) -> str:
        stored = writer.store(weights_role(role), ".bin", lambda path: path.write_bytes(data))
        files[weights_role(role)] = stored
        return stored.name

    def write(path: Path) -> None:
        logger.info("Writing the %s file, and checking it against Keras", runtime)
        path.write_bytes(serialize(functions, quantize, *[store_weights] * chosen.weights_apart))
        stages = NamedStages(chosen.open_file(path, 1, ()), first.geometry.num_special)
        engine = Engine(runtime, {name: (stages, x.geometry) for name, x in models.items()})
        for name, model in models.items():
            whole = prune(model, alpha=0)
            run = partial(_logits, engine, whole.schedule, name)
            checks.verify(run, whole, model.image_shape, quantize, runtime=runtime)

    return {role: writer.store(role, chosen.suffix, write), **files}


def _logits(
    engine: Engine, schedule: Schedule, variant: str | None, images: np.ndarray
) -> np.ndarray:
    return engine.run(Activations(0, images[0]), schedule, variant=variant).values[None]


def model_hash(model: ViT) -> str:
    description = [architecture_of(model), model.preprocessing.get_config()]
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for weight in model.weights:
        digest.update(np.ascontiguousarray(keras.ops.convert_to_numpy(weight), "<f4").data)
    return digest.hexdigest()


def _lower_resolutions(model: ViT) -> dict[str, ViT]:
    """The same blocks on smaller images. Each adds only an embedding to the file."""
    config = model.config
    if len(config.image_shape) == 4 or config.pooling == "flatten":
        return {}
    grids = {tuple(round(side * count) for count in config.grid) for side in _LOWER_SIDES}
    sizes = [[config.patch_size * n for n in grid] for grid in sorted(grids - {config.grid})]
    return {
        f"{h}x{w}": resized(model, (h, w), share=True, sharpen=True) for h, w in reversed(sizes)
    }


def _with_survivors(folder: Path, new: Manifest) -> Manifest:
    """Adds what was measured and trained for the bundle that `new` replaces, if it still holds."""
    with suppress(BundleError):
        former = Bundle.open(folder)
        trained = [r for x in RUNTIMES.values() if x.role in new.files for r in x.distilled_roles]
        roles = list(filter(former.has, (*CALIBRATION_ROLES, *trained)))
        for name, runtime in RUNTIMES.items():
            if former.has(runtime.role) and runtime.role not in new.files:
                logger.warning("%s loses its files for %s, which was not asked for", folder, name)
        if not former.manifest.same_model(new):
            if roles:
                logger.warning(
                    "The calibration and any distilled levels of %s were for another model or "
                    "precision, so they go: make them again",
                    folder,
                )
            return new
        for role in roles:
            former.file(role)
        files = {role: former.manifest.files[role] for role in roles}
        distilled = {name: x for name, x in former.manifest.variants.items() if x.distilled}
        return replace(new, files=new.files | files, variants=new.variants | distilled)
    return new
