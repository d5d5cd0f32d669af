# MOVED
from keras_janus.runtime.codecs import IMAGE_CODECS, TOKEN_CODECS, codec_at  # noqa: F401
