# MOVED
from keras_janus.datasets.data_set import known_lists  # noqa: F401
