# MOVED
from keras_janus.training.planning import read_labelled  # noqa: F401
