"""Network traces, as users save them."""
