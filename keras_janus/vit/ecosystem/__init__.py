"""Converting the ViTs of KerasHub and KerasCV. Neither package is ever imported here."""
