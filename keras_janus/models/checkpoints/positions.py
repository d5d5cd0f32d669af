"""Fitting a position embedding to another grid of patches."""

import numpy as np


def resize_positions(
    positions: np.ndarray, special: int, old: tuple[int, int], new: tuple[int, int]
) -> np.ndarray:
    """Interpolates the patches' rows of a `(tokens, width)` table, as transformers does."""
    if old == new:
        return positions
    grid = positions[special:].reshape(*old, -1)
    rows, columns = _bicubic(old[0], new[0]), _bicubic(old[1], new[1])
    resized = np.einsum("ay,bx,yxd->abd", rows, columns, grid, optimize=True)
    return np.concatenate([positions[:special], resized.reshape(-1, grid.shape[-1])])


def _bicubic(old: int, new: int) -> np.ndarray:
    # PyTorch's kernel (a = -0.75, clamped edges). Keras and Pillow use another, a = -0.5.
    a = -0.75
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None].astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centres[:, None])
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)
    matrix = np.zeros((new, old), np.float32)
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix
