# MOVED
from keras_janus.export.tflite import export_portable, runner  # noqa: F401
