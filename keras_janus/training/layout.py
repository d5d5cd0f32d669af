# MOVED
from keras_janus.training.planning import check_cost  # noqa: F401
