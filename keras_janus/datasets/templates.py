# MOVED
from keras_janus.datasets.prompts import Prompts, grouped  # noqa: F401
