# MOVED
from keras_janus.export.conversion import run_file, serialize_whole  # noqa: F401
