# MOVED
from keras_janus.evaluation.calibrate import find_cascades, hardly_agrees, measured  # noqa: F401
