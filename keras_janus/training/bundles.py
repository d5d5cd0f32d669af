# MOVED
from keras_janus.training.distill import distill_bundle, distill_student  # noqa: F401
