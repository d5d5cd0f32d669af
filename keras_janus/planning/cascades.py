# MOVED
from keras_janus.planning.options import (  # noqa: F401
    agreement_target,
    cascade_plans,
    least_agreement,
)
