# MOVED
from keras_janus.planning.frame import (  # noqa: F401
    Action,
    Answer,
    Cancel,
    Computed,
    Failed,
    Observation,
    Probe,
    Ready,
    Replied,
    Run,
    Send,
    SetTimer,
    TimeUp,
)
