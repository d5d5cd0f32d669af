"""A ViT's file for one runtime, stored once it has matched Keras."""

import importlib
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from keras_janus.bundle.manifest import StoredFile
from keras_janus.bundle.writing import Writer
from keras_janus.core.activations import Activations
from keras_janus.core.schedule import Schedule
from keras_janus.export import checks
from keras_janus.export.stages import stage_functions
from keras_janus.models.splitting import prune
from keras_janus.models.vit import ViT
from keras_janus.runtime.engine import Engine, NamedStages, embedding_stage
from keras_janus.runtime.registry import RUNTIMES, check_name, loadable, weights_role

logger = logging.getLogger("keras_janus")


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
    writer: Writer, runtime: str, role: str, models: Mapping[str | None, ViT], quantize: str | None
) -> dict[str, StoredFile]:
    """Stores `models`, which share their blocks and head, by name. Gives the files by role."""
    chosen, first = RUNTIMES[runtime], next(iter(models.values()))
    functions = stage_functions(first, {embedding_stage(k): x for k, x in models.items()})
    serialize = importlib.import_module(f"keras_janus.export.{runtime}_writer").serialize
    apart: dict[str, StoredFile] = {}

    def store_weights(data: bytes) -> str:
        apart.update(writer.store_bytes(weights_role(role), ".bin", data))
        return apart[weights_role(role)].name

    def write(path: Path) -> None:
        logger.info("Writing the %s file, and checking it against Keras", runtime)
        path.write_bytes(serialize(functions, quantize, *[store_weights] * chosen.weights_apart))
        with loadable([path, *(writer.folder / file.name for file in apart.values())]) as opened:
            stages = NamedStages(chosen.open_file(opened[0], 1, ()), first.geometry.num_special)
        engine = Engine(runtime, {name: (stages, x.geometry) for name, x in models.items()})
        for name, model in models.items():
            whole = prune(model, alpha=0)
            run = partial(_logits, engine, whole.schedule, name)
            checks.verify(run, whole, model.image_shape, quantize, runtime=runtime)

    return {role: writer.store(role, chosen.suffix, write), **apart}


def _logits(engine: Engine, schedule: Schedule, name: str | None, images: np.ndarray) -> np.ndarray:
    return engine.run(Activations(0, images[0]), schedule, network=name).values[None]
