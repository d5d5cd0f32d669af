"""What crosses the network. Needs neither Keras nor TensorFlow."""
