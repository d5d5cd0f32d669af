"""timm's MobileNetV3 in stock Keras layers.

The name gives the strides, activations and padding. The tensors give every width and depth.
"""

import itertools
import re

import keras
import numpy as np
from keras import KerasTensor, layers

from keras_janus.core.task import default_kind
from keras_janus.models import timm
from keras_janus.models.checkpoint import Checkpoint, pair
from keras_janus.models.classifier import Classifier

_NAME = re.compile(r"(?P<tf>tf_)?mobilenetv3_(?P<size>large|small)(?P<minimal>_minimal)?_\d{3}d?")
# The stride of each stage's first block, and how many stages use ReLU.
_STAGES = {"large": ((1, 2, 2, 2, 1, 2), 3), "small": ((2, 2, 2, 1, 2), 2)}
# The arguments that the tensors' shapes show, or that matter only to timm's training.
_HARMLESS = {"num_classes", "in_chans", "drop_rate", "drop_path_rate", "bn_momentum"}
_POOLING = "global_pool", "avg"
_MOMENTUM = 0.9


def is_mobilenet(checkpoint: Checkpoint) -> bool:
    return "mobilenet" in str(checkpoint.config.get("architecture"))


def read_mobilenet(checkpoint: Checkpoint) -> Classifier:
    architecture = checkpoint.config["architecture"]
    if (name := _NAME.fullmatch(architecture)) is None:
        rule = "a MobileNet must be V3, large or small, such as mobilenetv3_large_100"
        raise checkpoint.unsupported(rule, architecture=architecture)
    arguments = checkpoint.config.get("model_args") or {}
    given = [("global_pool", checkpoint.config.get("global_pool", "avg")), *arguments.items()]
    if changed := {k: v for k, v in given if k not in _HARMLESS and (k, v) != _POOLING}:
        raise checkpoint.unsupported("a MobileNetV3 must have timm's own layers", **changed)

    net = _Builder(checkpoint, same_padding=bool(name["tf"]))
    size = pair(timm.pretrained_cfg(checkpoint).get("input_size", (3, 224, 224))[1:])
    channels = net.shape("conv_stem")[1]
    strides, relu_stages = _STAGES[name["size"]]
    activation = "relu" if name["minimal"] else "hard_silu"
    pixels = keras.Input((*size, channels), name="pixels")
    x = net.normed(pixels, "conv_stem", "bn1", activation, stride=2)
    for stage, stride in enumerate(strides):
        for path in net.blocks(stage, "conv_dw"):
            first = path.endswith(".0")
            x = net.block(
                x, path, "relu" if stage < relu_stages else activation, stride if first else 1
            )
    for path in net.blocks(len(strides), "conv"):
        x = net.normed(x, f"{path}.conv", f"{path}.bn1", activation)
    x = layers.GlobalAveragePooling2D(name="pool", dtype="float32")(x)
    x = net.dense(x, "conv_head", activation)
    classified = net.has("classifier")
    model = keras.Model(pixels, net.dense(x, "classifier") if classified else x, name=architecture)
    checkpoint.check_all_taken(tuple(n for n in checkpoint.tensors if "num_batches_tracked" in n))
    count = model.output_shape[-1] if classified else None
    labels = timm.own_labels(checkpoint, count) or timm.imagenet_labels(checkpoint, count)
    preprocessing = timm.read_preprocessing(checkpoint, (*size, channels))
    return Classifier(model, preprocessing, labels, default_kind(count), architecture)


class _Builder:
    """Each method applies the layers that the checkpoint keeps under a path, with their weights."""

    def __init__(self, checkpoint: Checkpoint, same_padding: bool) -> None:
        self._checkpoint, self._same_padding = checkpoint, same_padding
        self._take = checkpoint.take

    def has(self, path: str) -> bool:
        return f"{path}.weight" in self._checkpoint.tensors

    def blocks(self, stage: int, layer: str) -> list[str]:
        """The paths of a stage's blocks, each of which has `layer`. There must be a first."""
        later = (f"blocks.{stage}.{index}" for index in itertools.count(1))
        return [
            f"blocks.{stage}.0",
            *itertools.takewhile(lambda x: self.has(f"{x}.{layer}"), later),
        ]

    def shape(self, path: str) -> tuple[int, ...]:
        return self._checkpoint.shape_of(f"{path}.weight")

    def block(self, inputs: KerasTensor, path: str, activation: str, stride: int) -> KerasTensor:
        norms = (f"{path}.bn{number}" for number in (1, 2, 3))
        expands = self.has(f"{path}.conv_pwl")
        x = self.normed(inputs, f"{path}.conv_pw", next(norms), activation) if expands else inputs
        x = self.normed(x, f"{path}.conv_dw", next(norms), activation, stride)
        if self.has(f"{path}.se.conv_reduce"):
            gate = self._apply(layers.GlobalAveragePooling2D, x, f"{path}.se.pool", keepdims=True)
            gate = self.dense(gate, f"{path}.se.conv_reduce", "relu")
            gate = self.dense(gate, f"{path}.se.conv_expand", "hard_sigmoid")
            x = self._apply(layers.Multiply, [x, gate], f"{path}.se")
        x = self.normed(x, f"{path}.conv_pwl" if expands else f"{path}.conv_pw", next(norms))
        if stride == 1 and x.shape == inputs.shape:
            return self._apply(layers.Add, [inputs, x], path)
        return x

    def normed(
        self, x: KerasTensor, path: str, norm: str, activation: str | None = None, stride: int = 1
    ) -> KerasTensor:
        """A convolution, its batch norm and its activation."""
        filters, _, side, _ = self.shape(path)
        padding = "same"
        if stride > 1 and not self._same_padding:  # PyTorch pads both sides alike.
            x = self._apply(layers.ZeroPadding2D, x, f"{path}.pad", padding=side // 2)
            padding = "valid"
        options = {"kernel_size": side, "strides": stride, "padding": padding, "use_bias": False}
        if path.endswith("conv_dw"):
            kernel = self._take(f"{path}.weight", x.shape[-1], 1, side, side).transpose(2, 3, 0, 1)
            x = self._apply(layers.DepthwiseConv2D, x, path, kernel, **options)
        else:
            kernel = self._take(f"{path}.weight", filters, x.shape[-1], side, side)
            kernel = kernel.transpose(2, 3, 1, 0)
            x = self._apply(layers.Conv2D, x, path, kernel, filters=filters, **options)
        parts = ("weight", "bias", "running_mean", "running_var")
        weights = [self._take(f"{norm}.{part}", filters) for part in parts]
        epsilon = 1e-3 if self._same_padding else 1e-5
        x = self._apply(
            layers.BatchNormalization, x, norm, *weights, epsilon=epsilon, momentum=_MOMENTUM
        )
        if activation is None:
            return x
        return self._apply(layers.Activation, x, f"{norm}.act", activation=activation)

    def dense(self, x: KerasTensor, path: str, activation: str | None = None) -> KerasTensor:
        """A linear layer, or a 1x1 convolution of one pixel."""
        units, _, *ones = self.shape(path)
        kernel = self._take(f"{path}.weight", units, x.shape[-1], *ones).reshape(units, -1).T
        bias = self._take(f"{path}.bias", units)
        if len(x.shape) == 2:
            return self._apply(
                layers.Dense, x, path, kernel, bias, units=units, activation=activation
            )
        options = {"filters": units, "kernel_size": 1, "activation": activation}
        return self._apply(layers.Conv2D, x, path, kernel[None, None], bias, **options)

    @staticmethod
    def _apply(
        kind: type[keras.Layer], x: object, path: str, *weights: np.ndarray, **options: object
    ) -> KerasTensor:
        layer = kind(name=path.replace(".", "_"), dtype="float32", **options)
        output = layer(x)
        layer.set_weights(weights)
        return output
