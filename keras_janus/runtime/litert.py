# MOVED
from keras_janus.runtime.backends import LiteRTFile as open_file  # noqa: F401
