"""The readers for the image towers of transformers' CLIP and SigLIP, which share a layout."""

from dataclasses import replace
from typing import Any

from keras_janus.checkpoints.reading import BlockNames, PoolNames, Positions, Reading
from keras_janus.checkpoints.source import Checkpoint, pair
from keras_janus.checkpoints.transformers_config import read_encoder

# What each family's config means by leaving a key out, where a plain ViT's means something else.
DEFAULTS: dict[str, dict[str, Any]] = {
    "clip": {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    "siglip": {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
}


def read_clip(checkpoint: Checkpoint) -> Reading:
    plain, prefix = _read_tower(checkpoint, "clip", "CLIP", special=1)
    tower = replace(
        plain,
        special_tokens={f"{prefix}embeddings.class_embedding": 1},
        embedding_norm=f"{prefix}pre_layrnorm",
        unbiased=("patch_embedding", "visual_projection"),
    ).configured(embedding_norm=True)
    if tower.classifiers:  # It reads the patches before the last norm.
        ignored = (*tower.ignored, f"{tower.final_norm}.")
        tower = replace(tower, final_norm=None, ignored=ignored)
        return tower.configured(pooling="mean", head_norm="none")
    if "visual_projection.weight" not in checkpoint.tensor_names:
        return tower
    return replace(tower, pre_logits="visual_projection").configured(
        pre_logits_dim=checkpoint.config.get("projection_dim", 512), pre_logits_activation="linear"
    )


def read_siglip(checkpoint: Checkpoint) -> Reading:
    plain, prefix = _read_tower(checkpoint, "siglip", "Siglip", special=0)
    tower = replace(plain, special_tokens={}).configured(
        class_token=False, pooling="mean", head_norm="tokens"
    )
    pool = PoolNames(
        f"{prefix}head", "probe", ("attention.in_proj_",), "attention.out_proj", "layernorm"
    )
    if tower.classifiers or f"{pool.path}.probe" not in checkpoint.tensor_names:
        return replace(tower, ignored=(*tower.ignored, f"{pool.path}."))
    return replace(tower, pool=pool).configured(
        pooling="attention", pooling_mlp_dim=tower.config.mlp_dim
    )


def tower_config(checkpoint: Checkpoint, tower: str) -> dict[str, Any]:
    """The keys that the config gives the "vision" or "text" tower."""
    config = checkpoint.config
    # In old files the second key overrules the first.
    return (config.get(f"{tower}_config") or {}) | (config.get(f"{tower}_config_dict") or {})


def block_names(prefix: str) -> BlockNames:
    qkv = tuple(f"self_attn.{role}_proj" for role in "qkv")
    return BlockNames(
        path=f"{prefix}encoder.layers.{{}}",
        attention_norm="layer_norm1",
        qkv=qkv,
        qkv_biases=tuple(f"{name}.bias" for name in qkv),
        attention_output="self_attn.out_proj",
        mlp_norm="layer_norm2",
        mlp_input=("mlp.fc1",),
        mlp_output="mlp.fc2",
    )


def _read_tower(
    checkpoint: Checkpoint, family: str, processor: str, special: int
) -> tuple[Reading, str]:
    alone = checkpoint.config["model_type"] != family
    vision = checkpoint.config if alone else tower_config(checkpoint, "vision")
    config = DEFAULTS[family] | vision
    plain = read_encoder(checkpoint, config, processor)
    nested = any(name.startswith("vision_model.") for name in checkpoint.tensor_names)
    prefix = "vision_model." if nested else ""
    rows, columns = (
        side // plain.config.patch_size for side in pair(config.get("image_size", 224))
    )
    return replace(
        plain,
        projection=f"{prefix}embeddings.patch_embedding",
        positions=Positions(
            f"{prefix}embeddings.position_embedding.weight", (rows, columns), special
        ),
        blocks=block_names(prefix),
        final_norm=f"{prefix}post_layernorm",
        ignored=("text_model.", "text_projection.", "logit_", f"{prefix}embeddings.position_ids"),
    ), prefix
