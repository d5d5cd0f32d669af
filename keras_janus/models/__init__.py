"""The ViT with its pruning and splitting, small networks, and the readers of checkpoints."""

# Loading Keras registers our classes, which must not happen halfway through one of their modules.
import keras  # noqa: F401
