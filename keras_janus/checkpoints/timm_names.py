"""What the name of a timm architecture says.

timm's config names an architecture and lists only the arguments that differ from it.
"""

import re
from typing import Any

from keras_janus.checkpoints.source import Checkpoint
from keras_janus.core.config import ACTIVATIONS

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


def recipe_of(checkpoint: Checkpoint) -> dict[str, Any]:
    # Old files keep these keys at the top level.
    return checkpoint.config.get("pretrained_cfg") or checkpoint.config


def timm_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """The arguments that timm gives its model, under timm's names, and some of our own."""
    config = checkpoint.config
    name = _NAME.fullmatch(config["architecture"])
    if name is None:
        rule = (
            "a timm model must be a plain ViT, DeiT, DeiT III, CLIP, SigLIP, DINOv2 or DINOv3, "
            "such as vit_base_patch16_224"
        )
        raise checkpoint.unsupported(rule, architecture=config["architecture"])
    width, depth, heads, ratio = _SIZES[name["size"]]
    channels, *size = recipe_of(checkpoint).get("input_size", (3, 224, 224))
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
    return arguments | {
        "distilled": bool(name["distilled"]),
        "clip": bool(name["clip"]),
        "dinov3": bool(name["dinov3"]),
        "gated": bool(name["plus"] or (name["dinov2"] and name["size"] == "giant")),
        "epsilon": 1e-5 if name["clip"] or name["dinov3"] else 1e-6,
    }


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
