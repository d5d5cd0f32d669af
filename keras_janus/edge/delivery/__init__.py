"""Getting events to a receiver that may be slow or away."""
