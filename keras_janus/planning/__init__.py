"""What to run where. Needs neither Keras nor TensorFlow."""
