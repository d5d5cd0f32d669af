"""The demo, and its stand-ins for a second machine and a network."""
