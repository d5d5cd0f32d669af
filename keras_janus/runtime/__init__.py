"""Running a model's stages, and timing them."""
