"""The reader for transformers' DINOv3: registers, and rotary positions in place of a table."""

from dataclasses import replace
from typing import Any

from keras_janus.checkpoints.reading import BlockNames, Reading
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.checkpoints.transformers_config import backbone_prefix, read_encoder
from keras_janus.checkpoints.transformers_dinov2 import LAYER_SCALES

_DEFAULTS: dict[str, Any] = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_attention_heads": 6,
    "layer_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "num_register_tokens": 0,
    "key_bias": False,
}


def read(checkpoint: Checkpoint) -> Reading:
    config, prefix = _DEFAULTS | checkpoint.config, backbone_prefix(checkpoint)
    plain = read_encoder(checkpoint, config, processor="DINOv3")
    registers, gated = config["num_register_tokens"], bool(config.get("use_gated_mlp"))
    qkv = {role: f"attention.{role[0]}_proj" for role in ("query", "key", "value")}
    biases = [f"{qkv[role]}.bias" if config.get(f"{role}_bias", True) else None for role in qkv]
    optional = {"proj_bias": ("o_proj",), "mlp_bias": ("gate_proj", "up_proj", "down_proj")}
    # Versions of transformers differ on this level.
    nested = any(name.startswith(f"{prefix}model.layer.") for name in checkpoint.tensor_names)
    return replace(
        plain,
        projection=f"{prefix}embeddings.patch_embeddings",
        special_tokens=plain.special_tokens | {f"{prefix}embeddings.register_tokens": registers},
        positions=None,
        blocks=BlockNames(
            path=prefix + ("model.layer.{}" if nested else "layer.{}"),
            attention_norm="norm1",
            qkv=tuple(qkv.values()),
            qkv_biases=tuple(biases),
            attention_output="attention.o_proj",
            mlp_norm="norm2",
            mlp_input=("mlp.gate_proj", "mlp.up_proj") if gated else ("mlp.up_proj",),
            mlp_output="mlp.down_proj",
            scales=LAYER_SCALES,
        ),
        final_norm=f"{prefix}norm",
        unbiased=tuple(n for key in optional if not config.get(key, True) for n in optional[key]),
        new_head={"pooling": "token_and_mean"},
    ).configured(
        num_registers=registers,
        rotary_base=config["rope_theta"],
        gated_mlp=gated,
        layer_scale=True,
    )
