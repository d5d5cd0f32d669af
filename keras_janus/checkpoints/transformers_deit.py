"""The reader for transformers' DeiT: a distillation token, which may have its own classifier."""

from dataclasses import replace

from keras_janus.checkpoints.reading import Reading
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.checkpoints.transformers_config import backbone_prefix, read_encoder

_DISTILLED = ("cls_classifier", "distillation_classifier")


def read(checkpoint: Checkpoint) -> Reading:
    plain = read_encoder(checkpoint, checkpoint.config, processor="DeiT")
    distilled = any(name.startswith(_DISTILLED) for name in checkpoint.tensor_names)
    token = f"{backbone_prefix(checkpoint)}embeddings.distillation_token"
    return replace(
        plain,
        special_tokens=plain.special_tokens | {token: 1},
        positions=plain.positions and replace(plain.positions, special=2),
        classifiers=_DISTILLED if distilled else plain.classifiers,
    ).configured(distillation_token=True, pooling="special" if distilled else "token")
