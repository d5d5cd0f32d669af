"""The geometry of a convolution, and how to cut its output into tiles that are lowered in turn."""

import math
from dataclasses import dataclass, replace
from typing import Any

Size = Any  # An int, or a scalar tensor where the size is not known until run time.

# Tuned with benchmarks/mec.py. Smaller tiles lose more to per-operation overhead than they gain
# from the cache, and every unrolled band makes the graph longer.
_TILE_BYTES = 4 << 20
_MIN_BAND_BYTES = 1 << 20
_MAX_BANDS = 8
_MIN_LOOPED_BATCH = 4
_ASSUMED_BATCH = 8


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a convolution.

    Output `i` reads the inputs `i * stride + tap * dilation - before`, and zero outside the image.
    """

    size: Size
    outputs: Size
    before: Size
    taps: int
    stride: int
    dilation: int

    def span(self, outputs: Size) -> Size:
        """How many inputs a run of consecutive outputs covers."""
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def after(self) -> Size:
        """How far the last output reads past the image; negative if it stops short."""
        return self.span(self.outputs) - self.before - self.size


@dataclass(frozen=True)
class Convolution:
    """The sizes of one channels-last convolution, and how it is to be computed."""

    batch: Size
    height: Axis
    width: Axis
    channels: int
    filters: int
    groups: int
    itemsize: int
    algorithm: str  # "auto", "solution_a" or "solution_b"
    max_workspace_bytes: int | None

    @property
    def strip(self) -> int:
        """The numbers that one input row adds to the lowered matrix for each output column."""
        return self.width.taps * self.channels

    @property
    def is_thin(self) -> bool:
        """Whether copying a strip costs less than writing and adding a partial output."""
        return self.height.taps > 1 and self.strip < self.filters


@dataclass(frozen=True)
class Tile:
    """How much of the output is computed at once.

    Looped tiles divide the output evenly and share one loop body. Otherwise a tile is a band of
    rows across the whole batch, the last may be shorter, and each has its own operations.
    """

    images: Size
    rows: Size
    columns: Size
    looped: bool = False


def workspace_bytes(conv: Convolution, tile: Tile) -> int:
    """An upper bound on a tile's temporary tensors, as if none were freed or fused."""
    height, width = conv.height, conv.width
    pixels = tile.images * tile.rows * tile.columns
    block = tile.images * height.span(tile.rows) * width.span(tile.columns) * conv.channels
    padded = (
        tile.images
        * (height.span(tile.rows) + height.span(1))
        * (width.span(tile.columns) + width.span(1))
        * conv.channels
    )
    lowered = tile.images * height.span(tile.rows) * tile.columns * conv.strip
    # Some runtimes copy each view of the lowered matrix, and groups need it regrouped.
    windows = pixels * height.taps * conv.strip * (1 if conv.groups == 1 else 2)
    products = pixels * conv.filters * (2 if conv.is_thin else height.taps + 2)
    index_bytes = 4 * tile.columns * (width.taps + tile.rows * height.taps)
    return (3 * block + padded + lowered + windows + products) * conv.itemsize + index_bytes


def choose_tile(conv: Convolution) -> Tile:
    """The largest tile under the workspace limit or, with no limit, a lean one that is fast."""
    whole = Tile(conv.batch, conv.height.outputs, conv.width.outputs)
    if conv.max_workspace_bytes is not None:
        return _tile_under_limit(conv, whole, conv.max_workspace_bytes)
    if conv.algorithm != "auto" or not all(isinstance(n, int) for n in (whole.rows, whole.columns)):
        return whole

    # Joining tiles copies the output once, which pays only if the lowering is larger than that.
    is_pointwise = conv.height.taps == conv.width.taps == 1
    if is_pointwise or (conv.is_thin and conv.height.taps * conv.strip <= conv.filters):
        return whole

    # Every tile reads the whole kernel again, so none should be smaller than the kernel.
    kernel_bytes = conv.height.taps * conv.strip * conv.filters // conv.groups * conv.itemsize
    batch = conv.batch if isinstance(conv.batch, int) else _ASSUMED_BATCH
    image_bytes = workspace_bytes(conv, replace(whole, images=1))
    if isinstance(conv.batch, int) and batch >= _MIN_LOOPED_BATCH:
        wanted = max(_TILE_BYTES, kernel_bytes) / image_bytes
        images = next((n for n in _divisors(batch) if n >= wanted), batch)
        if batch // images >= _MIN_LOOPED_BATCH:
            return replace(whole, images=images, looped=True)

    output_bytes = whole.rows * whole.columns * conv.filters * conv.itemsize
    bands = min(
        _MAX_BANDS,
        image_bytes // (3 * output_bytes),
        batch * image_bytes // max(_MIN_BAND_BYTES, kernel_bytes),
    )
    return replace(whole, rows=math.ceil(whole.rows / max(bands, 1)))


def _tile_under_limit(conv: Convolution, whole: Tile, limit: int) -> Tile:
    if isinstance(conv.batch, int) and workspace_bytes(conv, whole) <= limit:
        return whole
    # Only these shapes are contiguous in the output, so that a loop can write them in place.
    batches = _divisors(conv.batch) if isinstance(conv.batch, int) else [1]
    growing = [
        *(Tile(1, 1, columns, True) for columns in _divisors(whole.columns)),
        *(Tile(1, rows, whole.columns, True) for rows in _divisors(whole.rows)),
        *(Tile(images, whole.rows, whole.columns, True) for images in batches),
    ]
    fitting = [tile for tile in growing if workspace_bytes(conv, tile) <= limit]
    return fitting[-1] if fitting else growing[0]


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
