"""Arithmetic on a grid of patches or pixels, which layers, exporters and runtimes share."""

import numpy as np


def patch_centres(grid: tuple[int, int], special: int) -> np.ndarray:
    """Each token's (row, column), from -1 to 1. Special tokens are at 0, which rotates nothing."""
    rows, columns = ((2 * np.arange(side) + 1) / side - 1 for side in grid)
    centres = np.stack(np.meshgrid(rows, columns, indexing="ij"), axis=-1).reshape(-1, 2)
    return np.pad(centres, ((special, 0), (0, 0))).astype(np.float32)


def rotary_frequencies(head_dim: int, base: float) -> np.ndarray:
    """The `(2, head_dim)` matrix that turns a position into the angle of each channel of a head.

    Channel `i` turns with channel `i + head_dim / 2`. In each half, rows come before columns.
    """
    speeds = 2 * np.pi / base ** np.linspace(0, 1, head_dim // 4, endpoint=False)
    return np.tile(np.kron(np.eye(2), speeds), 2).astype(np.float32)


def bilinear(old: int, new: int) -> np.ndarray:
    """The `(old, new)` matrix that resizes one axis as Keras's `Resizing` does by default."""
    centres = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    return (1 - np.abs(np.arange(old)[:, None] - centres)).clip(0).astype(np.float32)
