# MOVED
from keras_janus.training.heads import fit_linear  # noqa: F401
