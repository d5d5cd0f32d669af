# MOVED
from keras_janus.cloud.server import ServerProcess  # noqa: F401
