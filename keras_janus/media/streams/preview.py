# MOVED
from keras_janus.media.streams.sources import save_preview  # noqa: F401
