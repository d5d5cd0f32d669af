"""The bundle format. Needs neither Keras nor TensorFlow."""
