# MOVED
from keras_janus.runtime.protocol import HEADER_LENGTH  # noqa: F401, I001
from keras_janus.runtime.protocol import INFO_ROUTE  # noqa: F401
from keras_janus.runtime.protocol import MODEL_HASH  # noqa: F401
from keras_janus.runtime.protocol import PROBE_ROUTE  # noqa: F401
from keras_janus.runtime.protocol import SERVER_HEADER  # noqa: F401
from keras_janus.runtime.protocol import TOKEN_VARIABLE  # noqa: F401
from keras_janus.runtime.protocol import InferRequest  # noqa: F401
from keras_janus.runtime.protocol import read_response  # noqa: F401
from keras_janus.runtime.protocol import write_request  # noqa: F401
