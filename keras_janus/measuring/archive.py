# MOVED
from keras_janus.measuring.predictions import label_archive  # noqa: F401
