# MOVED
from keras_janus.vit.conversion import output_kind_of  # noqa: F401
