# MOVED
from keras_janus.checkpoints.timm import pretrained_cfg as recipe_of  # noqa: F401
