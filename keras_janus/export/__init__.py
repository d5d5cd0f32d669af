"""Conversion to TFLite, and writing bundles."""
