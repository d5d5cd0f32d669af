"""One plan as a TFLite file for phones and browsers."""
