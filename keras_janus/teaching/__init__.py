"""Lessons on a device: a discriminant on each network's features, in NumPy alone."""
