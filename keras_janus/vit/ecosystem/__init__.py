# MOVED
from keras_janus.vit import sources as cv  # noqa: F401
from keras_janus.vit import sources as hub  # noqa: F401
from keras_janus.vit import sources as stock  # noqa: F401
