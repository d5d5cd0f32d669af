"""Calibration, simulation and reports."""
