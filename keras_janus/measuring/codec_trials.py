# MOVED
from keras_janus.measuring.levels import token_plans  # noqa: F401
