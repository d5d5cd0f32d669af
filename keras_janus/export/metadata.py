"""What a TFLite file says about itself: standard TFLite metadata, and our own description.

The metadata is a flatbuffer of TFLite's `metadata_schema.fbs`, which no maintained package writes.
The files that it names go in a zip archive after the model.
"""

import io
import json
import zipfile
from collections.abc import Sequence
from typing import Any

import flatbuffers
import keras
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_janus.core.defaults import schedule_for_cost
from keras_janus.core.geometry import Geometry
from keras_janus.core.schedule import Schedule, alpha_grid, capped, relative_cost
from keras_janus.export.litert_writer import pack
from keras_janus.export.portable_graph import INPUT
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.classifier import Classifier
from keras_janus.models.parts import ViTHalf
from keras_janus.models.vit import ViT

FORMAT, PLAIN_FORMAT, VERSION = "keras-janus-portable", "keras-janus-plain", 1
DESCRIPTION_FILE = "keras_janus.json"
_LABEL_FILES = {"scores": "labels.txt", "logits": "labels.txt", "distance": "distance.txt"}

# A table is a dict by field number. Bytes stand for one byte, and an array for floats.
Table = dict[int, Any]
_RGB = _FEATURES = _NORMALIZATION = _DESCRIPTIONS = b"\1"
_IMAGE = _AXIS_LABELS = b"\2"
_PIXELS: Table = {
    0: INPUT,
    1: "RGB pixels from 0 to 255",
    3: {0: _IMAGE, 1: {0: _RGB}},
    4: [{0: _NORMALIZATION, 1: {0: np.zeros(1), 1: np.ones(1)}}],
    5: {0: np.full(1, 255), 1: np.zeros(1)},
}


def describe(model: ViT | Classifier, point: int, quantize: str | None) -> dict[str, Any]:
    """The contents of a portable file's `keras_janus.json`, but for its `model_hash`.

    A network without tokens reads as a whole, unpruned model of no blocks.
    """
    plan: dict[str, Any] = {"num_layers": 0, "schedule": None, "cost": 1.0, "pruning": {}}
    if isinstance(model, ViT):
        plan = {
            "num_layers": model.num_layers,
            "schedule": model.schedule.get_config(),
            "cost": relative_cost(model.schedule, model.geometry),
            "pruning": _pruning_parameter(model.schedule, model.geometry),
        }
    return {
        "format": FORMAT,
        "version": VERSION,
        "quantize": quantize,
        "point": point,
        **plan,
        "output_kind": model.output_kind,
        "channels": model.image_shape[-1],
        "fit": fit_of(model.preprocessing),
        "labels": model.labels,
    }


def describe_plain(model: keras.Model) -> dict[str, Any]:
    """The same for a file that is not portable, whose caller must preprocess its images."""
    ours = isinstance(model, ViT | ViTHalf)
    known = getattr(model, "preprocessing", None) if ours else None
    return {
        "format": PLAIN_FORMAT,
        "version": VERSION,
        "preprocessing": known.get_config() if known else None,
        "output_kind": model.output_kind if ours else None,
        "labels": list(model.labels) if ours and model.labels else None,
    }


def asking(model_hash: str, preprocessing: Preprocessing) -> dict[str, Any]:
    """What to add to a description if a server with this other model gives the second opinion."""
    return {
        "model_hash": model_hash,
        "server": {"fit": fit_of(preprocessing), "channels": len(preprocessing.mean)},
    }


def fit_of(preprocessing: Preprocessing) -> dict[str, Any]:
    """How a picture is resized and cropped."""
    config = preprocessing.get_config()
    fit = {key: config[key] for key in ("size", "resize", "interpolation")}
    return fit | {"round_crop": True} if preprocessing.resize and preprocessing.round_crop else fit


def with_metadata(model: schema.ModelT, name: str, description: dict[str, Any]) -> bytes:
    """The file of a model, with its tensors named as in its signature, and described."""
    graph, (signature,) = model.subgraphs[0], model.signatureDefs
    for entry in (*signature.inputs, *signature.outputs):
        graph.tensors[entry.tensorIndex].name = entry.name
    files, outputs = {DESCRIPTION_FILE: json.dumps(description, indent=1)}, []
    for output in (graph.tensors[index].name.decode() for index in graph.outputs):
        table: Table = {0: output, 3: {0: _FEATURES, 1: {}}}
        # MediaPipe filters by category only if every output has labels.
        labels = [output] if output == "distance" else description["labels"]
        if labels and output in _LABEL_FILES:
            # A line break inside a label would shift every later one.
            file, lines = _LABEL_FILES[output], (" ".join(x.splitlines()) for x in labels)
            files[file] = "".join(f"{line}\n" for line in lines)
            table[6] = [{0: file, 2: _AXIS_LABELS}]
        outputs.append(table)
    pixels = _images(description["preprocessing"]) if "preprocessing" in description else _PIXELS
    entry = schema.MetadataT("TFLITE_METADATA", len(model.buffers))
    model.metadata = [*(model.metadata or ()), entry]
    model.buffers.append(schema.BufferT(np.frombuffer(_standard(name, pixels, outputs), np.uint8)))
    stream = io.BytesIO(pack(model))
    stream.seek(0, io.SEEK_END)
    with zipfile.ZipFile(stream, "w") as archive:
        for file, text in files.items():  # With no date, one model always gives the same bytes.
            archive.writestr(zipfile.ZipInfo(file), text.encode(errors="replace"))
    return stream.getvalue()


def _standard(name: str, pixels: Table, outputs: list[Table]) -> bytes:
    """The `ModelMetadata` of a file with this input and these outputs."""
    model = {
        0: name,
        1: "An image model, exported by keras_janus",
        3: [{2: [pixels], 3: outputs}],
        6: [{0: DESCRIPTION_FILE, 2: _DESCRIPTIONS}],
        7: "1.0.0",
    }
    builder = flatbuffers.Builder()
    builder.Finish(_write(builder, model), b"M001")
    return bytes(builder.Output())


def _images(preprocessing: dict[str, Any] | None) -> Table:
    """The input of a plain file. The standard states a mean and a deviation in pixel values."""
    table: Table = {0: "images", 1: "What the Keras model takes", 3: {0: _FEATURES, 1: {}}}
    if preprocessing is None:
        return table
    mean, std = (np.array(preprocessing[key]) / preprocessing["scale"] for key in ("mean", "std"))
    text = f"Normalised images, as `preprocessing` in {DESCRIPTION_FILE} says"
    return table | {1: text, 4: [{0: _NORMALIZATION, 1: {0: mean, 1: std}}]}


def _pruning_parameter(schedule: Schedule, geometry: Geometry) -> dict[str, float]:
    """How a request names this schedule. One that has no name goes by its cost."""
    if not schedule.prunes:
        return {"alpha": 0.0}
    cost = relative_cost(schedule, geometry)
    if schedule != schedule_for_cost(geometry, cost):
        for alpha in alpha_grid(geometry):
            if schedule == capped(Schedule.from_alpha(alpha, geometry.num_layers), geometry):
                return {"alpha": alpha}
    return {"cost": cost}


def _write(builder: flatbuffers.Builder, value: str | np.ndarray | Sequence[Table] | Table) -> int:
    if isinstance(value, str):
        return int(builder.CreateString(value, errors="replace"))
    if isinstance(value, np.ndarray):
        return int(builder.CreateNumpyVector(value.astype(np.float32)))
    if not isinstance(value, dict):
        tables = [_write(builder, table) for table in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return int(builder.EndVector())
    offsets = {n: _write(builder, x) for n, x in value.items() if not isinstance(x, bytes)}
    builder.StartObject(max(value, default=-1) + 1)
    for number, field in value.items():
        if number in offsets:
            builder.PrependUOffsetTRelativeSlot(number, offsets[number], 0)
        else:
            builder.PrependUint8Slot(number, field[0], 0)
    return int(builder.EndObject())
