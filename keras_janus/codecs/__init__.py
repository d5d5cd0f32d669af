"""The ways to code pixels and tokens for the wire."""
