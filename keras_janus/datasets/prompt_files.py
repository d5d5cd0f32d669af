# MOVED
from keras_janus.datasets.prompts import read_prompts  # noqa: F401
