"""A network that runs whole, with all that is needed to use it, and its file."""

import json
import math
import os
import zipfile
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_janus.core.files import output_file
from keras_janus.core.task import OutputKind
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.copying import check_copy
from keras_janus.models.tracing import Call, trace

FORMAT_VERSION = 1
H5_SUFFIXES = (".h5", ".hdf5")
# An entry of the `.keras` archive that Keras itself ignores.
_DESCRIPTION = "keras_janus_classifier.json"
# A layer from a mixed-precision model may have kept rounded constants, which it loads unrounded.
_RELOAD_TOLERANCE = 0.02
_KERNELS = ("kernel", "depthwise_kernel", "pointwise_kernel")


@dataclass(frozen=True)
class Classifier:
    """`model` is a functional model from `preprocessing`'s float pixels to one row of logits."""

    model: keras.Model
    preprocessing: Preprocessing
    labels: list[str] | None
    output_kind: OutputKind
    name: str

    def __post_init__(self) -> None:
        if self.image_shape != (*self.preprocessing.size, len(self.preprocessing.mean)):
            raise ValueError(
                f"`preprocessing` must give images of {self.image_shape}, as {self.name} takes. "
                f"Received: size={self.preprocessing.size}, mean={self.preprocessing.mean}"
            )
        if self.labels is not None and len(self.labels) != self.num_outputs:
            raise ValueError(
                f"`labels` must name each of the {self.num_outputs} outputs of {self.name}. "
                f"Received: {len(self.labels)} labels"
            )

    @property
    def num_outputs(self) -> int:
        return int(self.model.outputs[0].shape[-1])

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.model.inputs[0].shape[1:])

    @cached_property
    def multiply_adds(self) -> int:
        """Those of its convolutions, dense layers and attention, for one image."""
        return sum(map(_work, trace(self.model, np.zeros((1, *self.image_shape), np.float32))))

    def probe(self) -> np.ndarray:
        """Two seeded images, as `model` takes them."""
        pixels = np.random.default_rng(0).integers(0, 256, (2, *self.image_shape), np.uint8)
        return self.preprocessing.normalize(pixels)

    @property
    def head(self) -> layers.Dense | None:
        """The dense layer that gives the logits, if the model ends in one."""
        last = self.model.layers[-1]
        ends = isinstance(last, layers.Dense) and last.output is self.model.outputs[0]
        return last if ends else None

    @cached_property
    def backbone(self) -> keras.Model | None:
        """From pixels to the features that `head` reads. It shares `model`'s weights."""
        return None if self.head is None else keras.Model(self.model.inputs[0], self.head.input)


def kernel_size(layer: keras.Layer) -> int:
    """The number of weights by which a convolution or a dense layer multiplies."""
    kernels: list[Any] = [getattr(layer, name, None) for name in _KERNELS]
    return sum(math.prod(k.shape) for k in kernels if hasattr(k, "shape"))


def _work(call: Call) -> int:
    layer = call.layer
    # A transposed convolution applies its kernel at each place of the input, and not the output.
    places = call.input if isinstance(layer, layers.Conv2DTranspose) else call.output
    count = math.prod(places.shape[:-1])
    if isinstance(layer, layers.MultiHeadAttention):
        denses = layer.query_dense, layer.key_dense, layer.value_dense, layer.output_dense
        mixing = count * layer.num_heads * (layer.key_dim + (layer.value_dim or layer.key_dim))
        return count * (sum(map(kernel_size, denses)) + mixing)
    return count * kernel_size(layer)


def save_classifier(classifier: Classifier, path: str | os.PathLike[str]) -> Path:
    """Writes one `.keras` file, once it has been read back in safe mode and gives the same."""
    path = Path(path)
    description = {
        "version": FORMAT_VERSION,
        "preprocessing": classifier.preprocessing.get_config(),
        "labels": classifier.labels,
        "output_kind": classifier.output_kind,
        "name": classifier.name,
    }
    with output_file(path, ".keras") as scratch:
        # A model of the same layers leaves an optimizer's state behind.
        keras.Model(classifier.model.inputs[0], classifier.model.outputs[0]).save(scratch)
        with zipfile.ZipFile(scratch, "a") as archive:
            archive.writestr(_DESCRIPTION, json.dumps(description))
        try:
            loaded = load_keras_file(scratch)
        except ValueError as error:
            raise ValueError(
                f"Keras must be able to load {classifier.name} again: give each layer of your own "
                "a `get_config` and `@keras.saving.register_keras_serializable()`. "
                f"Received: {str(error.__cause__)[:200]}"
            ) from error
        run = partial(loaded.model, training=False)
        check_copy(classifier.model, [classifier.probe()], run, _RELOAD_TOLERANCE)
    return path


def load_keras_file(path: str | os.PathLike[str]) -> Classifier | keras.Model:
    """A `Classifier` if `save_classifier` wrote the file, and otherwise its bare model."""
    path, description = Path(path), None
    if not path.exists():
        raise ValueError(f"Cannot load {path}: there is no such file")
    try:
        if path.suffix.lower() in H5_SUFFIXES:
            with keras.saving.custom_object_scope({"DepthwiseConv2D": _DepthwiseOfKeras2}):
                return keras.saving.load_model(path, compile=False)
        if zipfile.is_zipfile(path) and (entry := zipfile.Path(path, _DESCRIPTION)).exists():
            description = json.loads(entry.read_bytes())
        model = keras.saving.load_model(path, compile=False)
    except Exception as error:  # A foreign or damaged archive fails in many ways.
        advice = (
            " It must hold a whole model, and not only weights. If Keras 3 cannot read it, build "
            "the model in Python, call `load_weights` and save it as .keras."
        ) * (path.suffix.lower() in H5_SUFFIXES)
        raise ValueError(
            f"Cannot load {path}: {str(error).partition(chr(10))[0]}{advice}"
        ) from error
    if description is None:
        return model
    if (version := description.pop("version")) > FORMAT_VERSION:
        raise ValueError(
            f"This keras_janus reads classifiers up to format {FORMAT_VERSION}: upgrade it. "
            f"Received: version={version} in {path}"
        )
    return Classifier(model, Preprocessing(**description.pop("preprocessing")), **description)


class _DepthwiseOfKeras2:
    """Keras 2 saved `groups`, which this layer never used and Keras 3 refuses."""

    @staticmethod
    def from_config(config: dict[str, Any]) -> layers.DepthwiseConv2D:
        unused = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
        return layers.DepthwiseConv2D.from_config(
            {k: v for k, v in config.items() if k not in unused}
        )
