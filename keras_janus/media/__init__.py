"""Decoding and preprocessing. Needs neither Keras nor TensorFlow."""
