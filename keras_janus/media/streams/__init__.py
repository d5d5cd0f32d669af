"""Cameras, URLs, pipes and iterables, as frames with times."""
