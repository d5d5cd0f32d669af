# MOVED
from keras_janus.datasets.prompts import read_labels  # noqa: F401
