# MOVED
from keras_janus.edge.streams import LastAnswer  # noqa: F401
