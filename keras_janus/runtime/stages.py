# MOVED
from keras_janus.runtime.engine import NamedStages, embedding_stage  # noqa: F401
