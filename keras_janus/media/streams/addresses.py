# MOVED
from keras_janus.core.http import without_secrets  # noqa: F401
