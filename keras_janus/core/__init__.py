"""Frozen records that all folders share, errors, and atomic files."""
