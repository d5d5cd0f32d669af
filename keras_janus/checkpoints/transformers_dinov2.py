"""The reader for transformers' DINOv2, with or without registers.

It has layer scale, and a classifier that also sees the patches.
"""

from dataclasses import replace
from typing import Any

from keras_janus.checkpoints.reading import Reading
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.checkpoints.transformers_config import backbone_prefix, read_encoder

LAYER_SCALES = ("layer_scale1.lambda1", "layer_scale2.lambda1")


def read(checkpoint: Checkpoint) -> Reading:
    newer = checkpoint.config["model_type"] == "dinov2_with_registers"
    defaults = {"patch_size": 16 if newer else 14, "layer_norm_eps": 1e-6, "mlp_ratio": 4}
    config: dict[str, Any] = defaults | checkpoint.config
    plain = read_encoder(checkpoint, config, processor="Bit")
    mlp_dim, mlp = int(plain.config.hidden_dim * config["mlp_ratio"]), ("mlp.fc1", "mlp.fc2")
    if config.get("use_swiglu_ffn"):
        plain = plain.configured(gated_mlp=True, activation="silu")
        mlp_dim, mlp = (int(mlp_dim * 2 / 3) + 7) // 8 * 8, ("mlp.weights_in", "mlp.weights_out")
    registers = config.get("num_register_tokens", 4) if newer else 0
    name = f"{backbone_prefix(checkpoint)}embeddings.register_tokens"
    return replace(
        plain,
        special_tokens=plain.special_tokens | ({name: registers} if newer else {}),
        positions=plain.positions and replace(plain.positions, antialias=newer),
        blocks=replace(
            plain.blocks,
            attention_norm="norm1",
            mlp_norm="norm2",
            mlp_input=mlp[:1],
            mlp_output=mlp[1],
            scales=LAYER_SCALES,
        ),
        new_head={"pooling": "token_and_mean"},
    ).configured(
        mlp_dim=mlp_dim,
        num_registers=registers,
        layer_scale=True,
        pooling="token_and_mean" if plain.classifiers else "token",
    )
