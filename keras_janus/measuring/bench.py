# MOVED
from keras_janus.measuring.evaluator import Evaluator as Bench  # noqa: F401
