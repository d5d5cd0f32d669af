# MOVED
from keras_janus.planning.estimates import LEAST_PADDING, PROBE_TIMEOUT_MS  # noqa: F401
