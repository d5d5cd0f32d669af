# MOVED
from keras_janus.evaluation.evaluator import Evaluation, evaluate, table  # noqa: F401
