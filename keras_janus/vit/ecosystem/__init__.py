"""Converting other ViTs written in Keras. KerasHub and KerasCV are never imported here."""
