"""The ViT, its layers, and ways to prune, split and convert a model."""

# Loading Keras registers our classes, which must not happen halfway through one of their modules.
import keras  # noqa: F401
