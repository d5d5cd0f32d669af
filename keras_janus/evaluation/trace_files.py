# MOVED
from keras_janus.evaluation.trace import read_trace  # noqa: F401
