# MOVED
from keras_janus.edge.batch import FileClassifier, Item  # noqa: F401
