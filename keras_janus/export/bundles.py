"""Writing a bundle."""

import hashlib
import json
import logging
import os
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

from keras_janus.bundle.calibration import surviving_calibration
from keras_janus.bundle.folder import check_destination, commit, store
from keras_janus.bundle.manifest import Manifest
from keras_janus.core.activations import Activations
from keras_janus.core.files import staged
from keras_janus.export import conversion
from keras_janus.export.precision import in_float32
from keras_janus.export.stages import stage_signatures
from keras_janus.runtime.engine import EdgeEngine
from keras_janus.vit.model import ViT, architecture_of
from keras_janus.vit.splitting import as_vit, prune

logger = logging.getLogger("keras_janus")


def load_model(source: str, prompts: dict[str, list[str]] | None = None) -> keras.Model:
    """Loads a `.keras` file, a checkpoint folder or a hub id."""
    logger.info("Loading %s", source)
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
    model: keras.Model, path: str | os.PathLike[str], quantize: str | None = "int8"
) -> Path:
    """Writes the folder from which `Client` and `keras-janus serve` run every plan.

    A bundle already at `path` stays usable until the new one is complete and has matched Keras.
    Its calibration is kept if the model, its schedule and the precision are the same.

    Args:
        model: A ViT. If it is pruned, its schedule is the bundle's default.
        path: The folder to write.
        quantize: The edge's weights: "int8", or None for float32. The cloud's stay float32.
    """
    folder, vit = Path(path), as_vit(model)
    conversion.check_exportable(vit, quantize)
    check_destination(folder)
    vit = prune(in_float32(vit))  # A view of the same weights, with no optimizer to be saved.
    with staged(folder, ".tflite") as edge, staged(folder, ".keras") as cloud:
        logger.info("Converting to TFLite")
        content = conversion.convert(stage_signatures(vit), vit)
        edge.write_bytes(conversion.to_int8(content) if quantize else content)
        del content
        logger.info("Checking the result against Keras")
        _verify(edge, vit, quantize)
        vit.save(cloud)
        files = {"edge": store("edge", edge), "cloud": store("cloud", cloud)}
    manifest = Manifest(
        model_hash=_model_hash(vit),
        architecture=architecture_of(vit),
        geometry=vit.geometry,
        preprocessing=vit.preprocessing,
        schedule=vit.schedule,
        labels=tuple(vit.labels) if vit.labels else None,
        num_outputs=vit.output_shape[-1],
        quantize=quantize,
        files=files,
        output_kind=vit.output_kind,
    )
    commit(folder, replace(manifest, files=files | surviving_calibration(folder, manifest)))
    return folder


def _verify(path: Path, model: ViT, quantize: str | None) -> None:
    whole, probe = prune(model, alpha=0), conversion.probe_images(model.image_shape, 1)
    got = EdgeEngine(path, model.geometry).run(Activations(0, probe[0]), whole.schedule)
    expected = keras.ops.convert_to_numpy(whole(probe))[0]
    conversion.require_agreement(conversion.relative_error(got.values, expected), quantize)


def _model_hash(model: ViT) -> str:
    description = [architecture_of(model), model.preprocessing.get_config()]
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for weight in model.weights:
        digest.update(np.ascontiguousarray(keras.ops.convert_to_numpy(weight), "<f4").data)
    return digest.hexdigest()
