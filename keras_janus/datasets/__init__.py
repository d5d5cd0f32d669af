"""Image lists and prompt files, as users save them."""
