# MOVED
from keras_janus.vit.layers import PatchEmbedding  # noqa: F401
