"""Memory-efficient convolution."""

# Loading Keras registers our classes, which must not happen halfway through one of their modules.
import keras  # noqa: F401
