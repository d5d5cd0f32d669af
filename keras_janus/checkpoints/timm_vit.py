"""The reader for timm's ViTs."""

from dataclasses import replace
from typing import Any

from keras_janus.checkpoints.reading import BlockNames, PoolNames, Positions, Reading
from keras_janus.checkpoints.source import Checkpoint, pair
from keras_janus.checkpoints.timm_config import imagenet_labels, own_labels, read_preprocessing
from keras_janus.checkpoints.timm_names import recipe_of, timm_arguments
from keras_janus.core.config import ViTConfig

_POOLINGS = {"token": "token", "avg": "mean", "map": "attention"}


def read(checkpoint: Checkpoint) -> Reading:
    a = timm_arguments(checkpoint)
    wrapped = any(name.startswith("timm_model.") for name in checkpoint.tensor_names)
    prefix = "timm_model." if wrapped else ""
    config = _config(checkpoint, a)
    special = {"cls_token": a["class_token"], "dist_token": a["distilled"]}
    special["reg_token"] = a["reg_tokens"]
    heads = ("head", "head_dist")[: 1 + a["distilled"]] if config.num_classes else ()
    stored = 0 if a["no_embed_class"] else config.num_learned_tokens
    pool = PoolNames(f"{prefix}attn_pool", "latent", ("q.", "kv."), "proj", "norm")
    reading = Reading(
        config,
        read_preprocessing(checkpoint, pair(a["img_size"]), a["in_chans"]),
        projection=f"{prefix}patch_embed.proj",
        special_tokens={prefix + name: int(count) for name, count in special.items() if count},
        positions=None
        if a["dinov3"]
        else Positions(f"{prefix}pos_embed", config.grid, stored, True),
        blocks=_block_names(a, prefix),
        final_norm=prefix + ("fc_norm" if config.head_norm == "pooled" else "norm"),
        classifiers=tuple(prefix + name for name in heads),
        labels=own_labels(checkpoint, config.num_classes),
        embedding_norm=f"{prefix}norm_pre" if a["pre_norm"] else None,
        pool=pool if config.pooling == "attention" else None,
        unbiased=("patch_embed.proj",) if a["pre_norm"] else (),
    )
    # timm stores CLIP's projection as a classifier, and fills in the bias with zeros.
    bias, units = f"{prefix}head.bias", config.num_classes
    unnamed = a["clip"] and not reading.labels and bias in checkpoint.tensor_names
    if unnamed and units and not checkpoint.take(bias, units).any():
        return replace(reading, output_kind="embedding")
    return replace(reading, labels=reading.labels or imagenet_labels(checkpoint, units))


def _config(checkpoint: Checkpoint, a: dict[str, Any]) -> ViTConfig:
    recipe, size, patch = recipe_of(checkpoint), pair(a["img_size"]), pair(a["patch_size"])[0]
    fc_norm = a["global_pool"] == "avg" if a["fc_norm"] is None else a["fc_norm"]
    pooling = "special" if a["distilled"] else _POOLINGS[a["global_pool"]]
    mlp_dim = int(a["embed_dim"] * a["mlp_ratio"])
    if a["gated"]:  # DINOv2 counts the gate in its ratio, and DINOv3 rounds the width up.
        mlp_dim = -(-mlp_dim // 8) * 8 if a["dinov3"] else mlp_dim // 2
    return ViTConfig(
        image_shape=(*size, a["in_chans"]),
        patch_size=patch,
        num_layers=a["depth"],
        num_heads=a["num_heads"],
        hidden_dim=a["embed_dim"],
        mlp_dim=mlp_dim,
        num_classes=checkpoint.config.get("num_classes", recipe.get("num_classes", 1000)) or None,
        pooling=pooling,
        head_norm="pooled" if fc_norm else "tokens",
        class_token=a["class_token"],
        distillation_token=a["distilled"],
        layer_scale=bool(a["init_values"]),
        proportional_attention=not str(recipe.get("tag")).startswith("mae"),
        activation=a["act_layer"],
        layer_norm_epsilon=a["epsilon"],
        num_registers=a["reg_tokens"],
        rotary_base=a.get("rope_temperature"),
        crop_to_patches=any(side % patch for side in size),
        embedding_norm=bool(a["pre_norm"]),
        gated_mlp=a["gated"],
        pooling_mlp_dim=mlp_dim if pooling == "attention" else None,
    )


def _block_names(a: dict[str, Any], prefix: str) -> BlockNames:
    names = BlockNames(
        path=f"{prefix}blocks.{{}}",
        attention_norm="norm1",
        qkv=("attn.qkv",),
        qkv_biases=("attn.qkv.bias" if a["qkv_bias"] else None,),
        attention_output="attn.proj",
        mlp_norm="norm2",
        mlp_input=("mlp.fc1",),
        mlp_output="mlp.fc2",
        scales=("ls1.gamma", "ls2.gamma") if a["init_values"] else (),
    )
    if not a["dinov3"]:
        return names
    return replace(
        names,
        qkv_biases=("attn.q_bias", None, "attn.v_bias") if a["qkv_bias"] else (None,),
        mlp_input=("mlp.fc1_g", "mlp.fc1_x") if a["gated"] else names.mlp_input,
        scales=("gamma_1", "gamma_2") if a["init_values"] else (),
    )
