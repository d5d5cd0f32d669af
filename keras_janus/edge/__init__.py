"""The device's half. Needs neither Keras nor TensorFlow."""
