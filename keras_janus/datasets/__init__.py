"""Image lists and network traces, as users save them."""
