"""The reader for transformers' VideoMAE: tubelets, fixed positions and no class token."""

from dataclasses import replace

from keras_janus.checkpoints.reading import Reading
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.checkpoints.transformers_config import read_encoder

# The classifier's norm takes PyTorch's default, whatever the config says.
_FC_NORM_EPSILON = 1e-5


def read(checkpoint: Checkpoint) -> Reading:
    config, plain = checkpoint.config, read_encoder(checkpoint, processor="VideoMAE")
    arguments = {
        **plain.arguments,
        "image_shape": (config.get("num_frames", 16), *plain.arguments["image_shape"]),
        "tubelet_size": config.get("tubelet_size", 2),
        "class_token": False,
        "pooling": "mean",
        "proportional_attention": False,
    }
    final_norm = plain.final_norm
    if not config.get("use_mean_pooling", True):
        if plain.classifiers:
            rule = "its classifier must read the mean, since pruning may remove the first patch"
            raise checkpoint.unsupported(rule, use_mean_pooling=False)
        arguments["head_norm"] = "tokens"
    elif plain.classifiers:
        final_norm, arguments["head_norm_epsilon"] = "fc_norm", _FC_NORM_EPSILON
    else:
        final_norm, arguments["head_norm"] = None, "none"
    return replace(
        plain,
        arguments=arguments,
        special_tokens=(),
        positions=replace(plain.positions, name=None),
        blocks=replace(plain.blocks, qkv_biases=_biases(checkpoint, plain)),
        final_norm=final_norm,
        ignored=(*plain.ignored, "encoder_to_decoder.", "mask_token"),
    )


def _biases(checkpoint: Checkpoint, plain: Reading) -> tuple[str | None, ...]:
    config = checkpoint.config
    if not config.get("qv_bias", config.get("qkv_bias", True)):
        return (None, None, None)
    # Versions of transformers differ on where these go, and on whether the keys have one.
    query, key, value = (f"{name}.bias" for name in plain.blocks.qkv)
    if not any(name.endswith(query) for name in checkpoint.tensor_names):
        query, value = "attention.attention.q_bias", "attention.attention.v_bias"
    has_key_bias = any(name.endswith(key) for name in checkpoint.tensor_names)
    return (query, key if has_key_bias else None, value)
