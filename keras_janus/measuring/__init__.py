"""Measuring a bundle on the user's images."""
