"""`python -m keras_janus` is the `keras-janus` command."""

from keras_janus.cli.app import main

main()
