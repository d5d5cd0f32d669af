"""Copying another library's ViT into ours, and checking that the two agree."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from keras_janus.vit.ecosystem import cv, hub
from keras_janus.vit.ecosystem.reading import Layer, Reading, unsupported
from keras_janus.vit.head import ClassifierHead
from keras_janus.vit.model import ViT
from keras_janus.vit.parts import parts_of

# The relative error that rounding may explain. GPUs multiply float32 at reduced precision.
_TOLERANCES = {"float32": 3e-3, "float16": 2e-2, "bfloat16": 1e-1}
_SQUASHING = ("softmax", "sigmoid", "log_softmax")


def convert(
    model_class: type[ViT],
    model: keras.Model,
    labels: Sequence[str] | None,
    preprocessing: dict[str, Any] | None,
) -> ViT:
    """The implementation of `ViT.from_keras`."""
    readers = [r for r in (hub, cv) if isinstance(model, keras.Model) and r.recognises(model)]
    if not readers:
        raise ValueError(
            "`model` must be a keras_janus.ViT, a KerasHub `ViTImageClassifier`, or built from "
            "KerasCV's `PatchingAndEmbedding` and `TransformerEncoder`. "
            f"Received: {type(model).__name__}"
        )
    reading = readers[0].read(model)
    arguments = {
        **_arguments(reading),
        "labels": labels,
        "preprocessing": (reading.preprocessing or {}) | (preprocessing or {}),
    }
    draft = model_class(**arguments, pooling=reading.poolings[0])
    _copy_weights(reading, draft)
    head = _agreeing_head(model, reading, draft)
    if reading.preprocessing is None and preprocessing is None:
        warnings.warn(
            f"{model.name!r} does not say how its images are scaled, so `preprocess` and bundles "
            "will scale them to [-1, 1]. To choose, pass `preprocessing` to `ViT.from_keras`.",
            stacklevel=3,
        )
    return model_class(
        **arguments, pooling=head.pooling, _parts=replace(parts_of(draft), head=head)
    )


def _arguments(reading: Reading) -> dict[str, Any]:
    def sizes(block: Any) -> dict[str, Any]:
        return {
            "num_heads": block.attention.num_heads,
            "mlp_dim": block.mlp_input.units,
            "layer_norm_epsilon": block.attention_norm.epsilon,
        }

    first, patch = sizes(reading.blocks[0]), tuple(reading.projection.kernel_size)
    if other := next((sizes(b) for b in reading.blocks if sizes(b) != first), None):
        raise unsupported("its blocks must be alike", first=first, other=other)
    if patch[0] != patch[1]:
        raise unsupported("patches must be square", patch_size=patch)
    *hidden, classifier = reading.dense_layers or [None]
    if hidden and (activation := hidden[0].activation.__name__) != "tanh":
        raise unsupported("a hidden layer in the head must use tanh", activation=activation)
    return {
        **reading.arguments,
        **first,
        "patch_size": patch[0],
        "num_layers": len(reading.blocks),
        "hidden_dim": reading.projection.filters,
        "class_token": reading.class_token is not None,
        "head_norm_epsilon": None if reading.final_norm is None else reading.final_norm.epsilon,
        "pre_logits_dim": hidden[0].units if hidden else None,
        "num_classes": None if classifier is None else classifier.units,
        "dtype": "float32",
    }


def _copy_weights(reading: Reading, vit: ViT) -> None:
    parts, width = parts_of(vit), vit.hidden_dim

    def linear(target: Layer, *sources: Layer) -> None:
        inputs, outputs = target.kernel.shape[0], target.units // len(sources)
        kernels = [_numpy(source.kernel).reshape(inputs, outputs) for source in sources]
        biases = [np.zeros(outputs) if s.bias is None else _numpy(s.bias).ravel() for s in sources]
        target.set_weights([np.concatenate(kernels, axis=1), np.concatenate(biases)])

    def norm(target: Layer, source: Layer) -> None:
        for name in ("gamma", "beta"):
            if (weight := getattr(source, name)) is not None:
                getattr(target, name).assign(_numpy(weight))

    # The rescaling before the projection is linear too, so the projection absorbs it.
    projection = parts.embedding.projection
    linear(projection, reading.projection)
    kernel, bias = projection.get_weights()
    gain, offset = (np.resize(x, len(kernel)) for x in (reading.gain, reading.offset))
    projection.set_weights([gain[:, None] * kernel, bias + offset @ kernel])
    parts.embedding.positions.assign(_numpy(reading.positions))
    if reading.class_token is not None:
        parts.embedding.special_tokens.assign(_numpy(reading.class_token).reshape(1, width))
    for block, attention, mlp in zip(reading.blocks, parts.attentions, parts.mlps, strict=True):
        source = block.attention
        norm(attention.norm, block.attention_norm)
        linear(attention.qkv, source.query_dense, source.key_dense, source.value_dense)
        linear(attention.projection, source.output_dense)
        norm(mlp.norm, block.mlp_norm)
        linear(mlp.expansion, block.mlp_input)
        linear(mlp.projection, block.mlp_output)
    if reading.final_norm is not None:
        norm(parts.head.norm, reading.final_norm)
    for name, source in zip(("classifier", "pre_logits"), reading.dense_layers[::-1], strict=False):
        linear(getattr(parts.head, name), source)


def _agreeing_head(model: keras.Model, reading: Reading, vit: ViT) -> ClassifierHead:
    """`vit`'s head with the pooling that gives `model`'s outputs. Raises if there is none.

    Slicing and averaging leave no layer to inspect, so only the outputs can tell.
    """
    noise = np.random.default_rng(0).uniform(-1, 1, (2, *vit.image_shape))
    probe = ((noise - reading.offset) / reading.gain).astype(np.float32)
    outputs = keras.tree.flatten(model(probe, training=False))
    if [tuple(x.shape) for x in outputs] != [(2, vit.output_shape[-1])]:
        shapes = [(None, *x.shape[1:]) for x in outputs]
        raise unsupported(f"it must have one output, of shape {vit.output_shape}", shapes=shapes)
    expected, parts = _numpy(outputs[0]), parts_of(vit)
    state = parts.connect({"images": probe}, vit.schedule, 0, vit.num_layers)

    trials = []
    for pooling in reading.poolings:
        head = ClassifierHead.from_config({**parts.head.get_config(), "pooling": pooling})
        head.build(tuple(state["tokens"].shape))
        head.set_weights(parts.head.get_weights())
        logits = head(state["tokens"], state["sizes"])
        for name in ("linear", *_SQUASHING):
            difference = _numpy(keras.activations.get(name)(logits)) - expected
            error = np.linalg.norm(difference) / (np.linalg.norm(expected) + 1e-12)
            trials.append((float(np.nan_to_num(error, nan=np.inf)), name, head))
    error, activation, head = min(trials, key=lambda trial: trial[0])
    tolerance = _TOLERANCES.get(reading.projection.compute_dtype, _TOLERANCES["float32"])
    if error > tolerance:
        raise unsupported(
            f"the copy's outputs must agree with its own within {tolerance}, and it computes "
            "something that a plain ViT does not",
            relative_error=float(f"{error:.3g}"),
        )
    if activation != "linear":
        warnings.warn(
            f"{model.name!r} ends in {activation}. Its copy gives the logits before that.",
            stacklevel=4,
        )
    return head


def _numpy(x: Any) -> np.ndarray:
    return keras.ops.convert_to_numpy(keras.ops.cast(x, "float32"))
