# MOVED
from keras_janus.edge.batch import Batch as Crew  # noqa: F401
from keras_janus.runtime.pool import AHEAD  # noqa: F401
