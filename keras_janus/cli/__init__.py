"""The `keras-janus` command: arguments and printing."""
