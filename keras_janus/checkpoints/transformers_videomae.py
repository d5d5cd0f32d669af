"""The reader for transformers' VideoMAE: tubelets, fixed positions and no class token."""

from dataclasses import replace

from keras_janus.checkpoints.reading import Reading
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.checkpoints.transformers_config import read_encoder

# The classifier's norm takes PyTorch's default, whatever the config says.
_FC_NORM_EPSILON = 1e-5


def read(checkpoint: Checkpoint) -> Reading:
    config = checkpoint.config
    plain = read_encoder(checkpoint, config, processor="VideoMAE")
    video = replace(
        plain,
        special_tokens={},
        positions=plain.positions and replace(plain.positions, name=None),
        blocks=replace(plain.blocks, qkv_biases=_biases(checkpoint, plain)),
        ignored=(*plain.ignored, "encoder_to_decoder.", "mask_token"),
    ).configured(
        image_shape=(config.get("num_frames", 16), *plain.config.image_shape),
        tubelet_size=config.get("tubelet_size", 2),
        class_token=False,
        pooling="mean",
        proportional_attention=False,
    )
    if not config.get("use_mean_pooling", True):
        pooling = "first_patch" if plain.classifiers else "mean"
        return video.configured(pooling=pooling, head_norm="tokens")
    if plain.classifiers:
        return replace(video, final_norm="fc_norm").configured(head_norm_epsilon=_FC_NORM_EPSILON)
    return replace(video, final_norm=None).configured(head_norm="none")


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
