"""Copying another library's ViT into ours, and checking that the two agree."""

import re
import warnings
from dataclasses import replace
from typing import Any, TypeVar

import keras
import numpy as np

from keras_janus.core.task import OutputKind
from keras_janus.models.keras_vits import Block, SourceViT, probe_images, read, unsupported
from keras_janus.models.logits import SQUASHING
from keras_janus.models.parts import Parts, make_parts, parts_of
from keras_janus.models.tracing import Layer, named, relative_error, to_numpy

Model = TypeVar("Model", bound=keras.Model)

# The relative error that rounding may explain. GPUs multiply float32 at reduced precision.
_TOLERANCES = {"float32": 3e-3, "float16": 2e-2, "bfloat16": 1e-1}
_REGRESSION_LOSS = re.compile(r"mean_?(squared|absolute)|huber|log_?cosh|^m[sa][lp]?e$")


def convert(model_class: type[Model], model: keras.Model) -> Model:
    """A `ViT` that computes what `model` does, but for a last activation."""
    found = read(model)
    arguments = _arguments(found)
    draft = model_class(**arguments, pooling=found.poolings[0])
    parts = parts_of(draft)
    _copy_weights(found, parts)
    _check_stages(found, parts)
    head, activation = _agreeing_head(model, found, draft)
    if activation != "linear":
        warnings.warn(
            f"{model.name!r} ends in {activation}. Its copy gives the logits before that.",
            stacklevel=3,
        )
    kind = output_kind_of(model, activation) if draft.num_classes else None
    parts = replace(parts, head=head)
    return model_class(**arguments, pooling=head.pooling, output_kind=kind, _parts=parts)


def output_kind_of(model: keras.Model, activation: str) -> OutputKind | None:
    """What the last activation says of the outputs, or else the loss that they were trained on."""
    if activation != "linear":
        return "sigmoid" if activation == "sigmoid" else None
    loss = getattr(model, "loss", None)
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    if name.lower().startswith(("binary", "bce")):
        return "sigmoid"
    return "embedding" if _REGRESSION_LOSS.search(name.lower()) else None


def _arguments(found: SourceViT) -> dict[str, Any]:
    def sizes(block: Block) -> dict[str, Any]:
        attention = block.attention
        own_width = attention.num_heads * attention.key_dim != width
        return {
            "num_heads": attention.num_heads,
            "head_dim": attention.key_dim if own_width else None,
            "layer_norm_epsilon": block.attention_norm.epsilon,
        }

    width = found.projection.kernel.shape[-1]
    first = sizes(found.blocks[0])
    if odd := next((block for block in found.blocks if sizes(block) != first), None):
        rule = "its blocks must be alike"
        raise unsupported(rule, first=first, other=sizes(odd), layer=named(odd.attention))
    inner = [block.mlp_input.units for block in found.blocks]
    *hidden, classes = [layer.units for layer in found.dense_layers] or [None]
    return {
        **found.arguments,
        **first,
        "num_layers": len(found.blocks),
        "hidden_dim": width,
        "mlp_dim": inner if len(set(inner)) > 1 else inner[0],
        "class_token": found.class_token is not None,
        "head_norm_epsilon": None if found.final_norm is None else found.final_norm.epsilon,
        "pre_logits_dim": hidden if len(hidden) > 1 else next(iter(hidden), None),
        "num_classes": classes,
        "dtype": "float32",
    }


def _copy_weights(found: SourceViT, parts: Parts) -> None:
    embedding, head = parts.embedding, parts.head
    # The rescaling before the projection is linear too, so the projection absorbs it.
    _copy_dense(embedding.projection, found.projection)
    kernel, bias = embedding.projection.get_weights()
    gain, offset = (np.resize(x, len(kernel)) for x in (found.gain, found.offset))
    embedding.projection.set_weights([gain[:, None] * kernel, bias + offset @ kernel])
    embedding.positions.assign(to_numpy(found.positions))
    if found.class_token is not None:
        embedding.special_tokens.assign(to_numpy(found.class_token).reshape(-1, len(bias)))
    for block, attention, mlp in zip(found.blocks, parts.attentions, parts.mlps, strict=True):
        source = block.attention
        _copy_norm(attention.norm, block.attention_norm)
        _copy_dense(attention.qkv, source.query_dense, source.key_dense, source.value_dense)
        _copy_dense(attention.projection, source.output_dense)
        _copy_norm(mlp.norm, block.mlp_norm)
        _copy_dense(mlp.expansion, block.mlp_input)
        _copy_dense(mlp.projection, block.mlp_output)
    if found.final_norm is not None:
        _copy_norm(head.norm, found.final_norm)
    targets = head.hidden_layers() + ([head.classifier] if head.num_classes else [])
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


def _check_stages(found: SourceViT, parts: Parts) -> None:
    halves = (half for block in zip(parts.attentions, parts.mlps, strict=True) for half in block)
    for stage, layer in zip(found.stages, (parts.embedding, *halves), strict=False):
        sizes = [np.ones(stage.input.shape[:2], np.float32)] if layer in parts.attentions else []
        tokens = keras.tree.flatten(layer(stage.input, *sizes))[0]
        _require_agreement(found, relative_error(tokens, stage.output), stage.suspects)


def _agreeing_head(model: keras.Model, found: SourceViT, vit: keras.Model) -> tuple[Layer, str]:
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
        for name in ("linear", *SQUASHING):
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
