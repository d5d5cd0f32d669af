"""`kj.Bundle`: all that is done to a bundle, from Python. The commands only call it and print."""
