"""Arithmetic on a grid of patches or pixels, which readers, layers and exporters share."""

import numpy as np
from PIL import Image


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


def sinusoid(count: int, width: int) -> np.ndarray:
    """The original Transformer's table: sines in the even columns and cosines in the odd ones."""
    columns = np.arange(width)
    angles = np.arange(count)[:, None] / 10000 ** (columns // 2 * 2 / width)
    return np.where(columns % 2, np.cos(angles), np.sin(angles)).astype(np.float32)


def resize_positions(
    positions: np.ndarray,
    special: int,
    old: tuple[int, int],
    new: tuple[int, int],
    antialias: bool = False,
) -> np.ndarray:
    """Interpolates the patches' rows of a `(tokens, width)` table.

    It does so as transformers does, or with `antialias` as timm does.
    """
    if old == new:
        return positions
    grid = positions[special:].reshape(*old, -1)
    rows, columns = map(_antialiased_bicubic if antialias else _bicubic, old, new)
    resized = np.einsum("ay,bx,yxd->abd", rows, columns, grid, optimize=True)
    return np.concatenate([positions[:special], resized.reshape(-1, grid.shape[-1])])


def _antialiased_bicubic(old: int, new: int) -> np.ndarray:
    # With antialiasing PyTorch follows Pillow, whose matrix is what it makes of the identity.
    identity = Image.fromarray(np.eye(old, dtype=np.float32))
    return np.asarray(identity.resize((old, new), Image.Resampling.BICUBIC))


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
