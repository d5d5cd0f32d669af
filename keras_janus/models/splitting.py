# MOVED
from keras_janus.models.variants import ORIGINS, as_vit, prune, split  # noqa: F401
