"""Reading pretrained weights, with one reader for each family."""
