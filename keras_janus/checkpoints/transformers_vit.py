"""The reader for transformers' ViT."""

from keras_janus.checkpoints.reading import Reading
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.checkpoints.transformers_config import read_encoder


def read(checkpoint: Checkpoint) -> Reading:
    return read_encoder(checkpoint, checkpoint.config, processor="ViT")
