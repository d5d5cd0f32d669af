# MOVED
from keras_janus.media.streams.frames import read_ahead  # noqa: F401
