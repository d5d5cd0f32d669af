"""The reader for transformers' DINOv2: layer scale, and a classifier that also sees the patches."""

from dataclasses import replace

from keras_janus.checkpoints.reading import Reading
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.checkpoints.transformers_config import read_encoder

_DEFAULTS = {"patch_size": 14, "layer_norm_eps": 1e-6, "mlp_ratio": 4}


def read(checkpoint: Checkpoint) -> Reading:
    config = checkpoint.config = {**_DEFAULTS, **checkpoint.config}
    if config.get("use_swiglu_ffn"):
        raise checkpoint.unsupported("the MLP must not be gated", use_swiglu_ffn=True)
    plain = read_encoder(checkpoint, processor="Bit")
    return replace(
        plain,
        arguments={
            **plain.arguments,
            "mlp_dim": int(plain.arguments["hidden_dim"] * config["mlp_ratio"]),
            "layer_scale": True,
            "pooling": "token_and_mean" if plain.classifiers else "token",
        },
        blocks=replace(
            plain.blocks,
            attention_norm="norm1",
            mlp_norm="norm2",
            mlp_input="mlp.fc1",
            mlp_output="mlp.fc2",
            scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
        ),
        new_head={"pooling": "token_and_mean"},
    )
