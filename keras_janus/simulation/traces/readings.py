# MOVED
from keras_janus.simulation.traces.units import Units  # noqa: F401
