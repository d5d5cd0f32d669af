# MOVED
from keras_janus.export.stages import check_runtime, store_stages  # noqa: F401
