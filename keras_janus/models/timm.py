"""The reader for timm's ViTs, and the labels and preprocessing of any timm model.

timm's config names an architecture and lists only the arguments that differ from it.
"""

import math
import re
import warnings
from typing import Any

from keras_janus.core.config import ACTIVATIONS, ViTConfig
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.checkpoint import Checkpoint, UnavailableError, pair, per_channel
from keras_janus.models.weights import Layout

# Width, depth, heads and MLP ratio.
_SIZES = {
    "tiny": (192, 12, 3, 4),
    "xsmall": (256, 10, 4, 4),
    "small": (384, 12, 6, 4),
    "medium": (512, 12, 8, 4),
    "betwixt": (640, 12, 10, 4),
    "base": (768, 12, 12, 4),
    "large": (1024, 24, 16, 4),
    "so400m": (1152, 27, 16, 3.7362),
    "huge": (1280, 32, 16, 4),
    "giant": (1408, 40, 16, 48 / 11),
    "giantopt": (1536, 40, 16, 4),
    "gigantic": (1664, 48, 16, 64 / 13),
}
_NAME = re.compile(
    rf"(?P<family>vit|deit3?)_(?P<size>{'|'.join(_SIZES)})(?P<distilled>_distilled)?"
    r"(?P<plus>_plus(?=_patch\d+_dinov3))?_patch(?P<patch>\d+)_(?:"
    r"(?:(?P<clip>clip_)(?P<quick>quickgelu_)?|(?P<siglip>siglip_)?(?P<gap>gap_)?)"
    r"(?P<side>\d+)(?P<miil>_miil)?"
    r"|(?P<registers>reg4_)?(?P<dinov2>dinov2)"
    r"|(?P<dinov3>dinov3)(?P<qkvb>_qkvb)?)"
)
# Arguments that do not change what a trained model computes.
_INERT = re.compile(r".*drop.*_rate|weight_init|fix_init|dynamic_img_size|num_classes")
_SYNONYMS = {"num_reg_tokens": "reg_tokens", "use_fc_norm": "fc_norm"}
_POOLINGS = {"token": "token", "avg": "mean", "map": "attention"}
_LAYER_NAMES: dict[str, Any] = {
    "projection": "patch_embed.proj",
    "special_tokens": ("cls_token", "dist_token", "reg_token"),
    "positions": "pos_embed",
    "first_norm": "norm_pre",
    "block": "blocks.{}.",
    "attention_norm": "norm1",
    "qkv": ("attn.qkv",),
    "attention_output": "attn.proj",
    "mlp_norm": "norm2",
    "mlp_input": ("mlp.fc1",),
    "mlp_output": "mlp.fc2",
    "scales": ("ls1.gamma", "ls2.gamma"),
    "pool": "attn_pool.",
    "probe": "latent",
    "pool_qkv": ("q.", "kv."),
    "pool_output": "proj",
    "pool_norm": "norm",
    "ignored": (),
}


def pretrained_cfg(checkpoint: Checkpoint) -> dict[str, Any]:
    # Old files keep these keys at the top level.
    return checkpoint.config.get("pretrained_cfg") or checkpoint.config


def read(checkpoint: Checkpoint) -> Layout:
    name = _NAME.fullmatch(checkpoint.config["architecture"])
    if name is None:
        rule = (
            "a timm model must be a plain ViT, DeiT, DeiT III, CLIP, SigLIP, DINOv2 or DINOv3, "
            "such as vit_base_patch16_224"
        )
        raise checkpoint.unsupported(rule, architecture=checkpoint.config["architecture"])
    arguments = _arguments(checkpoint, name)
    config = _config(checkpoint, name, arguments)
    units, heads = config.num_classes, ("head", "head_dist") if name["distilled"] else ("head",)
    biases = {"patch_embed.proj": not config.embedding_norm, "qkv": arguments["qkv_bias"]}
    layout = Layout(
        **_LAYER_NAMES,
        final_norm="fc_norm" if config.head_norm == "pooled" else "norm",
        classifiers=heads if units else (),
        unbiased=tuple(layer for layer, has_bias in biases.items() if not has_bias),
        config=config,
        preprocessing=read_preprocessing(checkpoint, config.image_shape),
        labels=own_labels(checkpoint, units),
        table_grid=config.grid,
        table_tokens=0 if arguments["no_embed_class"] else config.num_learned_tokens,
        antialias=True,
    )
    if name["dinov3"]:
        layout = layout.changed(
            qv_biases=("attn.q_bias", "attn.v_bias") if arguments["qkv_bias"] else (),
            mlp_input=("mlp.fc1_g", "mlp.fc1_x") if config.gated_mlp else layout.mlp_input,
            scales=("gamma_1", "gamma_2"),
        )
    # timm stores CLIP's projection as a classifier, and fills in the bias with zeros.
    unnamed = name["clip"] and not layout.labels and "head.bias" in checkpoint.tensors
    if unnamed and units and not checkpoint.take("head.bias", units).any():
        return layout.changed(output_kind="embedding")
    return layout.changed(labels=layout.labels or imagenet_labels(checkpoint, units))


def _arguments(checkpoint: Checkpoint, name: re.Match[str]) -> dict[str, Any]:
    """The arguments that timm gives its model, under timm's names."""
    config = checkpoint.config
    width, depth, heads, ratio = _SIZES[name["size"]]
    channels, *size = pretrained_cfg(checkpoint).get("input_size", (3, 224, 224))
    arguments = {
        "img_size": size,
        "in_chans": channels,
        "patch_size": int(name["patch"]),
        "embed_dim": width,
        "depth": depth,
        "num_heads": heads,
        "mlp_ratio": ratio,
        "class_token": True,
        "reg_tokens": 0,
        "global_pool": "token",
        "pre_norm": False,
        "fc_norm": None,
        "qkv_bias": not name["miil"],
        "init_values": False,
        "no_embed_class": False,
        "act_layer": "gelu",
    } | _differences(name)
    arguments["global_pool"] = config.get("global_pool") or arguments["global_pool"]
    for key, value in (config.get("model_args") or {}).items():
        if _SYNONYMS.get(key, key) in arguments:
            arguments[_SYNONYMS.get(key, key)] = value
        elif value and not _INERT.fullmatch(key):
            raise checkpoint.unsupported("`model_args` must describe a plain ViT", **{key: value})
    pools = ("token", "avg") if name["dinov3"] else ("token", "avg", "map")
    for key, allowed in (("global_pool", pools), ("act_layer", ACTIVATIONS)):
        if arguments[key] not in allowed:
            raise checkpoint.unsupported(f"`{key}` must be in {allowed}", **{key: arguments[key]})
    return arguments


def _differences(name: re.Match[str]) -> dict[str, Any]:
    """How the named family differs from a plain ViT of its size."""
    size, changes = name["size"], dict[str, Any]()
    if name["gap"]:
        changes = {"class_token": False, "global_pool": "avg", "fc_norm": False}
    if name["siglip"]:
        # timm gives tanh GELU only to the architectures that SigLIP 2 added.
        newer = name["patch"] == "32" or size == "giantopt"
        newer |= (size, name["patch"]) == ("so400m", "16")
        newer |= (size, name["side"]) == ("large", "512")
        changes = {"class_token": False, "global_pool": "map"} | changes
        return changes | {"act_layer": "gelu_tanh" if newer else "gelu"}
    if name["gap"] and size in ("medium", "betwixt"):
        return changes | {"qkv_bias": False, "init_values": True}
    if name["gap"] and size == "base":
        return changes | {"num_heads": 16}
    if name["clip"]:
        return {"pre_norm": True, "act_layer": "quick_gelu" if name["quick"] else "gelu"}
    if name["dinov2"]:
        registers = {"reg_tokens": 4, "no_embed_class": True} if name["registers"] else {}
        giant = {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 2.66667 * 2, "act_layer": "silu"}
        return {"init_values": True} | registers | (giant if size == "giant" else {})
    if name["dinov3"]:
        return ({"num_heads": 20} if size == "huge" else {}) | {
            "reg_tokens": 4,
            "global_pool": "avg",
            "fc_norm": False,
            "qkv_bias": bool(name["qkvb"]),
            "init_values": True,
            "act_layer": "silu" if name["plus"] else "gelu",
            "rope_temperature": 100,
        }
    if name["family"] == "deit3":
        return changes | {"init_values": True, "no_embed_class": True}
    return changes


def _config(checkpoint: Checkpoint, name: re.Match[str], a: dict[str, Any]) -> ViTConfig:
    settings = pretrained_cfg(checkpoint)
    size, patch = pair(a["img_size"]), pair(a["patch_size"])[0]
    fc_norm = a["global_pool"] == "avg" if a["fc_norm"] is None else a["fc_norm"]
    pooling = "special" if name["distilled"] else _POOLINGS[a["global_pool"]]
    mlp_dim = int(a["embed_dim"] * a["mlp_ratio"])
    gated = bool(name["plus"] or (name["dinov2"] and name["size"] == "giant"))
    if gated:  # DINOv2 counts the gate in its ratio, and DINOv3 rounds the width up.
        mlp_dim = -(-mlp_dim // 8) * 8 if name["dinov3"] else mlp_dim // 2
    return ViTConfig(
        image_shape=(*size, a["in_chans"]),
        patch_size=patch,
        num_layers=a["depth"],
        num_heads=a["num_heads"],
        hidden_dim=a["embed_dim"],
        mlp_dim=mlp_dim,
        num_classes=checkpoint.config.get("num_classes", settings.get("num_classes", 1000)) or None,
        pooling=pooling,
        head_norm="pooled" if fc_norm else "tokens",
        class_token=a["class_token"],
        distillation_token=bool(name["distilled"]),
        layer_scale=bool(a["init_values"]),
        proportional_attention=not str(settings.get("tag")).startswith("mae"),
        activation=a["act_layer"],
        layer_norm_epsilon=1e-5 if name["clip"] or name["dinov3"] else 1e-6,
        num_registers=a["reg_tokens"],
        rotary_base=a.get("rope_temperature"),
        crop_to_patches=any(side % patch for side in size),
        embedding_norm=bool(a["pre_norm"]),
        gated_mlp=gated,
        pooling_mlp_dim=mlp_dim if pooling == "attention" else None,
    )


# timm keeps ImageNet's names in its own package. This config has them under the Apache licence.
IMAGENET_SOURCE, _IMAGENET_CLASSES = "google/vit-base-patch16-224", 1000


def imagenet_labels(checkpoint: Checkpoint, num_classes: int | None) -> list[str] | None:
    """ImageNet's names for a model with as many classes, which is how timm infers them."""
    if num_classes != _IMAGENET_CLASSES:
        return None
    try:
        names = Checkpoint(IMAGENET_SOURCE, cache_dir=checkpoint.cache_dir).config["id2label"]
    except UnavailableError as error:
        note = f"{checkpoint.name} will answer with numbers, for want of ImageNet's names: {error}"
        warnings.warn(note, stacklevel=2)
        return None
    return [names[str(index)] for index in range(num_classes)]


def own_labels(checkpoint: Checkpoint, num_classes: int | None) -> list[str] | None:
    def first(*keys: str) -> Any:  # The keys are each spelling that timm has had, newest first.
        places = checkpoint.config, pretrained_cfg(checkpoint)
        return next((place[key] for place in places for key in keys if place.get(key)), None)

    names = first("label_names", "label_name", "labels")
    if not names or not num_classes:
        return None
    if isinstance(names, dict):
        names = [names.get(str(index), str(index)) for index in range(num_classes)]
    if len(names) != num_classes:
        warnings.warn(
            f"{checkpoint.name} names {len(names)} classes and has {num_classes}, so its names are "
            "left out. Set `model.labels` to give the right ones.",
            stacklevel=2,
        )
        return None
    descriptions = first("label_descriptions", "display_name") or {}
    return [descriptions.get(name, name) for name in names]


def read_preprocessing(checkpoint: Checkpoint, shape: tuple[int, ...]) -> Preprocessing:
    settings, size, channels = pretrained_cfg(checkpoint), pair(shape[:2]), shape[2]
    mode = settings.get("crop_mode") or "center"
    if mode not in ("center", "squash"):
        raise checkpoint.unsupported("`crop_mode` must be 'center' or 'squash'", crop_mode=mode)
    height, width = (math.floor(side / (settings.get("crop_pct") or 0.875)) for side in size)
    return Preprocessing(
        size=size,
        resize=(height, width) if mode == "squash" else min(height, width),
        interpolation=settings.get("interpolation", "bicubic"),
        mean=per_channel(settings.get("mean", (0.485, 0.456, 0.406)), channels),
        std=per_channel(settings.get("std", (0.229, 0.224, 0.225)), channels),
        round_crop=True,
    )
