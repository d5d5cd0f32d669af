"""The reader for timm's ViT, DeiT and DeiT III.

timm's config names an architecture and lists only the arguments that differ from it.
"""

import math
import re
from typing import Any

from keras_janus.checkpoints.reading import BlockNames, Positions, Reading
from keras_janus.checkpoints.source import Checkpoint, pair, per_channel
from keras_janus.media.preprocessing import Preprocessing

# Width, depth, heads and MLP ratio.
_SIZES = {
    "tiny": (192, 12, 3, 4),
    "small": (384, 12, 6, 4),
    "medium": (512, 12, 8, 4),
    "betwixt": (640, 12, 10, 4),
    "base": (768, 12, 12, 4),
    "large": (1024, 24, 16, 4),
    "huge": (1280, 32, 16, 4),
    "giant": (1408, 40, 16, 48 / 11),
    "gigantic": (1664, 48, 16, 64 / 13),
}
_NAME = re.compile(
    rf"(?P<family>vit|deit3?)_(?P<size>{'|'.join(_SIZES)})(?P<distilled>_distilled)?"
    r"_patch(?P<patch>\d+)_(?:(?P<gap>gap_)?\d+(?P<miil>_miil)?|(?P<dinov2>dinov2))"
)
_ACTIVATIONS = ("gelu", "gelu_tanh", "quick_gelu", "relu", "silu")
# Arguments that do not change what a trained model computes.
_INERT = re.compile(r".*drop.*_rate|weight_init|fix_init|dynamic_img_size|num_classes")


def read(checkpoint: Checkpoint) -> Reading:
    config, recipe = checkpoint.config, _recipe(checkpoint)
    a = _timm_arguments(checkpoint)
    wrapped = any(name.startswith("timm_model.") for name in checkpoint.tensor_names)
    prefix = "timm_model." if wrapped else ""
    preprocessing = _read_preprocessing(checkpoint, pair(a["img_size"]), a["in_chans"])
    averages = a["global_pool"] == "avg"
    fc_norm = averages if a["fc_norm"] is None else a["fc_norm"]
    num_classes = config.get("num_classes", recipe.get("num_classes", 1000))
    labels = config.get("label_names")
    if isinstance(labels, dict):
        labels = [labels.get(str(index), str(index)) for index in range(num_classes)]
    descriptions = config.get("label_descriptions") or {}
    patch = pair(a["patch_size"])[0]
    arguments = {
        "image_shape": (*preprocessing.size, a["in_chans"]),
        "patch_size": patch,
        "num_layers": a["depth"],
        "num_heads": a["num_heads"],
        "hidden_dim": a["embed_dim"],
        "mlp_dim": int(a["embed_dim"] * a["mlp_ratio"]),
        "num_classes": num_classes,
        "labels": [descriptions.get(n, n) for n in labels] if labels and num_classes else None,
        "pooling": "special" if a["distilled"] else "mean" if averages else "token",
        "head_norm": "pooled" if fc_norm else "tokens",
        "class_token": a["class_token"],
        "distillation_token": a["distilled"],
        "layer_scale": bool(a["init_values"]),
        "proportional_attention": not str(recipe.get("tag")).startswith("mae"),
        "activation": a["act_layer"],
    }
    special = ("cls_token", "dist_token")[: a["class_token"] + a["distilled"]]
    heads = ("head", "head_dist")[: 1 + a["distilled"]] if num_classes else ()
    grid = (preprocessing.size[0] // patch, preprocessing.size[1] // patch)
    return Reading(
        arguments,
        preprocessing,
        projection=f"{prefix}patch_embed.proj",
        special_tokens=tuple(prefix + name for name in special),
        positions=Positions(f"{prefix}pos_embed", grid, not a["no_embed_class"], antialias=True),
        blocks=BlockNames(
            path=f"{prefix}blocks.{{}}",
            attention_norm="norm1",
            qkv=("attn.qkv",),
            qkv_biases=("attn.qkv.bias" if a["qkv_bias"] else None,),
            attention_output="attn.proj",
            mlp_norm="norm2",
            mlp_input="mlp.fc1",
            mlp_output="mlp.fc2",
            scales=("ls1.gamma", "ls2.gamma") if a["init_values"] else (),
        ),
        final_norm=prefix + ("fc_norm" if fc_norm else "norm"),
        classifiers=tuple(prefix + name for name in heads),
    )


def _recipe(checkpoint: Checkpoint) -> dict[str, Any]:
    # Old files keep these keys at the top level.
    return checkpoint.config.get("pretrained_cfg") or checkpoint.config


def _timm_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """The arguments that timm gives its `VisionTransformer`, under timm's names."""
    config = checkpoint.config
    name = _NAME.fullmatch(config["architecture"])
    if name is None or (name["dinov2"] and name["size"] == "giant"):
        rule = "a timm model must be a plain ViT, DeiT or DeiT III, such as vit_base_patch16_224"
        raise checkpoint.unsupported(rule, architecture=config["architecture"])
    width, depth, heads, ratio = _SIZES[name["size"]]
    gap, deit3 = bool(name["gap"]), name["family"] == "deit3"
    scaled_gap = gap and name["size"] in ("medium", "betwixt")
    channels, *size = _recipe(checkpoint).get("input_size", (3, 224, 224))
    arguments = {
        "img_size": size,
        "in_chans": channels,
        "patch_size": int(name["patch"]),
        "embed_dim": width,
        "depth": depth,
        "num_heads": 16 if gap and name["size"] == "base" else heads,
        "mlp_ratio": ratio,
        "class_token": not gap,
        "global_pool": config.get("global_pool") or ("avg" if gap else "token"),
        "fc_norm": False if gap else None,
        "qkv_bias": not (name["miil"] or scaled_gap),
        "init_values": deit3 or scaled_gap or bool(name["dinov2"]),
        "no_embed_class": deit3,
        "act_layer": "gelu",
    }
    for key, value in (config.get("model_args") or {}).items():
        if key in arguments:
            arguments[key] = value
        elif value and not _INERT.fullmatch(key):
            raise checkpoint.unsupported("`model_args` must describe a plain ViT", **{key: value})
    for key, allowed in (("global_pool", ("token", "avg")), ("act_layer", _ACTIVATIONS)):
        if arguments[key] not in allowed:
            raise checkpoint.unsupported(f"`{key}` must be in {allowed}", **{key: arguments[key]})
    return {**arguments, "distilled": bool(name["distilled"])}


def _read_preprocessing(
    checkpoint: Checkpoint, size: tuple[int, int], channels: int
) -> Preprocessing:
    recipe = _recipe(checkpoint)
    mode = recipe.get("crop_mode") or "center"
    if mode not in ("center", "squash"):
        raise checkpoint.unsupported("`crop_mode` must be 'center' or 'squash'", crop_mode=mode)
    height, width = (math.floor(side / (recipe.get("crop_pct") or 0.875)) for side in size)
    return Preprocessing(
        size=size,
        resize=(height, width) if mode == "squash" else min(height, width),
        interpolation=recipe.get("interpolation", "bicubic"),
        mean=per_channel(recipe.get("mean", (0.485, 0.456, 0.406)), channels),
        std=per_channel(recipe.get("std", (0.229, 0.224, 0.225)), channels),
        round_crop=True,
    )
