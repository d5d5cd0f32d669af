"""Copying another library's ViT into ours, and checking that the two agree."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import keras
import numpy as np

from keras_janus.core.config import PRE_LOGITS_ACTIVATIONS
from keras_janus.core.task import OutputKind
from keras_janus.models.head import ClassifierHead
from keras_janus.models.keras_vits import (
    Block,
    SourceViT,
    probe_images,
    read,
    recognises,
    unsupported,
)
from keras_janus.models.parts import make_parts, parts_of
from keras_janus.models.tracing import Layer, named, relative_error, to_numpy

Model = TypeVar("Model", bound=keras.Model)

# The relative error that rounding may explain. GPUs multiply float32 at reduced precision.
_TOLERANCES = {"float32": 3e-3, "float16": 2e-2, "bfloat16": 1e-1}
_SQUASHING = ("softmax", "sigmoid", "log_softmax")
_REGRESSION_LOSS = re.compile(r"mean_?(squared|absolute)|huber|log_?cosh|^m[sa][lp]?e$")


def convert(
    model_class: type[Model],
    model: keras.Model,
    labels: Sequence[str] | None,
    preprocessing: dict[str, Any] | None,
    output_kind: OutputKind | None,
) -> Model:
    """The implementation of `ViT.from_keras`."""
    if not (isinstance(model, keras.Model) and recognises(model)):
        raise ValueError(
            "`model` must be a keras_janus.ViT, a KerasHub `ViTImageClassifier`, or built from "
            "KerasCV's `TransformerEncoder` or Keras's `MultiHeadAttention`. "
            f"Received: {type(model).__name__}{_first_weights(model)}"
        )
    found = read(model)
    arguments = {
        **_arguments(found),
        "labels": labels,
        "preprocessing": stated_preprocessing(found.preprocessing, preprocessing),
    }
    draft = model_class(**arguments, pooling=found.poolings[0])
    _copy_weights(found, draft)
    _check_stages(found, draft)
    head, activation = _agreeing_head(model, found, draft)
    if activation != "linear":
        warnings.warn(
            f"{model.name!r} ends in {activation}. Its copy gives the logits before that.",
            stacklevel=3,
        )
    if output_kind is None and draft.num_classes:
        output_kind = output_kind_of(model, activation)
    parts = replace(parts_of(draft), head=head)
    return model_class(**arguments, pooling=head.pooling, output_kind=output_kind, _parts=parts)


def stated_preprocessing(own: dict[str, Any] | None, given: dict[str, Any] | None) -> Any:
    """The model's `own` preprocessing with the user's keys, or "unknown" if neither scales."""
    if not isinstance(given, dict | None):
        raise ValueError(
            "`preprocessing` must be a dict, such as {'mean': [0.5] * 3, 'std': [0.5] * 3} for "
            f"-1 to 1. Received: preprocessing={given!r}"
        )
    stated = (own or {}) | (given or {})
    return stated if {"mean", "std"} <= stated.keys() else "unknown"


def _first_weights(model: object) -> str:
    layers = [layer for layer in getattr(model, "layers", ()) if layer.weights][:8]
    return f" of {', '.join(map(named, layers))}" if layers else ""


def output_kind_of(model: keras.Model, activation: str) -> OutputKind | None:
    """What the last activation says of the outputs, or else the loss that they were trained on."""
    if activation != "linear":
        return "sigmoid" if activation == "sigmoid" else None
    loss = getattr(model, "loss", None)
    name = (
        loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    ).lower()
    if name.startswith(("binary", "bce")):
        return "sigmoid"
    return "embedding" if _REGRESSION_LOSS.search(name) else None


def _arguments(found: SourceViT) -> dict[str, Any]:
    def sizes(block: Block) -> dict[str, Any]:
        attention = block.attention
        if attention.value_dim not in (None, attention.key_dim):
            raise unsupported("`value_dim` must be `key_dim`", layer=named(attention))
        own_width = attention.num_heads * attention.key_dim != width
        return {
            "num_heads": attention.num_heads,
            "head_dim": attention.key_dim if own_width else None,
            "layer_norm_epsilon": block.attention_norm.epsilon,
        }

    width = found.projection.kernel.shape[-1]
    first = sizes(found.blocks[0])
    for block in found.blocks:
        if sizes(block) != first:
            layer = named(block.attention)
            raise unsupported(
                "its blocks must be alike", first=first, other=sizes(block), layer=layer
            )
        if block.mlp_output.units != width:
            raise unsupported(f"an MLP must end {width} wide", layer=named(block.mlp_output))
    patch = found.arguments.get("patch_size")
    sides = (patch, patch) if patch else tuple(found.projection.kernel_size)
    if sides[0] != sides[1]:
        raise unsupported("patches must be square", patch_size=sides)
    *hidden, classifier = found.dense_layers or [None]
    activation = hidden[0].activation.__name__ if hidden else "tanh"
    if activation not in PRE_LOGITS_ACTIVATIONS:
        rule = f"the head's hidden layers must use one of {PRE_LOGITS_ACTIVATIONS}"
        raise unsupported(rule, layer=named(hidden[0]), activation=activation)
    inner, units = [b.mlp_input.units for b in found.blocks], [layer.units for layer in hidden]
    return {
        "pre_logits_activation": activation,
        **found.arguments,
        **first,
        "patch_size": sides[0],
        "num_layers": len(found.blocks),
        "hidden_dim": width,
        "mlp_dim": inner if len(set(inner)) > 1 else inner[0],
        "class_token": found.class_token is not None,
        "head_norm_epsilon": None if found.final_norm is None else found.final_norm.epsilon,
        "pre_logits_dim": units if len(units) > 1 else next(iter(units), None),
        "num_classes": None if classifier is None else classifier.units,
        "dtype": "float32",
    }


def _copy_weights(found: SourceViT, vit: keras.Model) -> None:
    parts, width = parts_of(vit), vit.hidden_dim

    # The rescaling before the projection is linear too, so the projection absorbs it.
    projection = parts.embedding.projection
    _copy_dense(projection, found.projection)
    kernel, bias = projection.get_weights()
    gain, offset = (np.resize(x, len(kernel)) for x in (found.gain, found.offset))
    projection.set_weights([gain[:, None] * kernel, bias + offset @ kernel])
    parts.embedding.positions.assign(to_numpy(found.positions))
    if found.class_token is not None:
        parts.embedding.special_tokens.assign(to_numpy(found.class_token).reshape(-1, width))
    for block, attention, mlp in zip(found.blocks, parts.attentions, parts.mlps, strict=True):
        source = block.attention
        _copy_norm(attention.norm, block.attention_norm)
        _copy_dense(attention.qkv, source.query_dense, source.key_dense, source.value_dense)
        _copy_dense(attention.projection, source.output_dense)
        _copy_norm(mlp.norm, block.mlp_norm)
        _copy_dense(mlp.expansion, block.mlp_input)
        _copy_dense(mlp.projection, block.mlp_output)
    if found.final_norm is not None:
        _copy_norm(parts.head.norm, found.final_norm)
    targets = parts.head.hidden_layers() + ([parts.head.classifier] if vit.num_classes else [])
    for target, source in zip(targets, found.dense_layers, strict=True):
        _copy_dense(target, source)


def _copy_dense(target: Layer, *sources: Layer) -> None:
    inputs, outputs = target.kernel.shape[0], target.units // len(sources)
    if odd := [s for s in sources if np.prod(s.kernel.shape) != inputs * outputs]:
        rule = f"this layer must map {inputs} values to {outputs}"
        raise unsupported(rule, layer=odd[0].path, kernel=tuple(odd[0].kernel.shape))
    kernels = [to_numpy(source.kernel).reshape(inputs, outputs) for source in sources]
    biases = [np.zeros(outputs) if s.bias is None else to_numpy(s.bias).ravel() for s in sources]
    target.set_weights([np.concatenate(kernels, axis=1), np.concatenate(biases)])


def _copy_norm(target: Layer, source: Layer) -> None:
    for name in ("gamma", "beta"):
        if (weight := getattr(source, name)) is not None:
            if tuple(weight.shape) != tuple(getattr(target, name).shape):
                raise unsupported("a norm must act on each token", layer=named(source))
            getattr(target, name).assign(to_numpy(weight))


def _check_stages(found: SourceViT, vit: keras.Model) -> None:
    parts = parts_of(vit)
    halves = (half for block in zip(parts.attentions, parts.mlps, strict=True) for half in block)
    for stage, layer in zip(found.stages, (parts.embedding, *halves), strict=False):
        sizes = [np.ones(stage.input.shape[:2], np.float32)] if layer in parts.attentions else []
        tokens = keras.tree.flatten(layer(stage.input, *sizes))[0]
        _require_agreement(found, relative_error(tokens, stage.output), stage.suspects)


def _agreeing_head(
    model: keras.Model, found: SourceViT, vit: keras.Model
) -> tuple[ClassifierHead, str]:
    """`vit`'s head with the pooling, and the last activation, that give `model`'s outputs.

    Slicing and averaging leave no layer to inspect, so only the outputs can tell.
    """
    probe = probe_images(vit.image_shape, found.gain, found.offset)
    outputs = keras.tree.flatten(model(probe, training=False))
    if [tuple(x.shape) for x in outputs] != [(2, vit.output_shape[-1])]:
        shapes = [(None, *x.shape[1:]) for x in outputs]
        raise unsupported(f"it must have one output, of shape {vit.output_shape}", shapes=shapes)
    expected, parts = to_numpy(outputs[0]), parts_of(vit)
    state = parts.connect({"images": probe}, vit.schedule, 0, vit.num_layers)

    trials = []
    for pooling in found.poolings:
        head = make_parts(replace(vit.config, pooling=pooling), "float32").head
        head.build(tuple(state["tokens"].shape))
        head.set_weights(parts.head.get_weights())
        logits = head(state["tokens"], state["sizes"])
        for name in ("linear", *_SQUASHING):
            if "softmax" not in name or logits.shape[-1] > 1:
                got = keras.activations.get(name)(logits)
                trials.append((relative_error(got, expected), head, name))
    error, head, activation = min(trials, key=lambda trial: trial[0])
    _require_agreement(found, error, found.head_suspects)
    return head, activation


def _require_agreement(found: SourceViT, error: float, suspects: str) -> None:
    tolerance = _TOLERANCES.get(found.projection.compute_dtype, _TOLERANCES["float32"])
    if error > tolerance:
        raise unsupported(
            f"the copy's outputs must agree with its own within {tolerance}, and it computes "
            "something that a plain ViT does not",
            **({"layers": suspects} if suspects else {}),
            relative_error=float(f"{error:.3g}"),
        )
