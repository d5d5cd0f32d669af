"""Measuring a bundle: calibrating, evaluating, labelling archives and simulating links."""
