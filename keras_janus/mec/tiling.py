"""The geometry of a convolution, and how to cut its output into tiles that are lowered in turn."""

import math
from dataclasses import dataclass, replace
from typing import Any

Size = Any  # An int, or a scalar tensor where the size is not known until run time.

# Tuned with benchmarks/mec.py. Smaller tiles lose more to per-operation overhead than they gain
# from the cache, and every unrolled band makes the graph longer.
_MIN_TILE_BYTES = 4 << 20
_MAX_UNROLLED = 8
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
    def kernel_bytes(self) -> int:
        return self.height.taps * self.strip * self.filters // self.groups * self.itemsize

    @property
    def copies_windows(self) -> bool:
        """Whether a tile is one product over copied windows, or one per kernel row over views."""
        if self.algorithm != "auto" or self.height.taps == 1:
            return True
        # XLA copies the kernel to split it into rows, which must not use up the workspace.
        if self.max_workspace_bytes and self.kernel_bytes > self.max_workspace_bytes // 4:
            return True
        # With few channels, copying a strip costs less than writing and adding a partial output.
        return self.strip < self.filters


@dataclass(frozen=True)
class Tile:
    """How much of the output is computed at once.

    Looped tiles share one loop body, so they divide the output evenly; only the pieces of a single
    row may not, and are then unrolled inside the body. With no loop, a tile is a band of rows
    across the whole batch, and the last may be shorter.
    """

    images: Size
    rows: Size
    columns: Size
    looped: bool = False


def workspace_bytes(conv: Convolution, tile: Tile) -> int:
    """An upper bound on a tile's temporary tensors, as if none were freed or fused."""
    height, width = conv.height, conv.width
    pixels = tile.images * tile.rows * tile.columns
    rows, columns = height.span(tile.rows), width.span(tile.columns)
    # The block as read and as reordered, then as padded for either border and as cut to size.
    blocks = 2 * rows * columns
    if height.before or width.before or max(height.after, width.after) > 0:
        blocks += 2 * (rows + height.span(1)) * (columns + width.span(1))
    lowered = tile.images * rows * tile.columns * conv.strip
    # XLA copies even the windows that are views, and groups need them regrouped.
    windows = pixels * height.taps * conv.strip * (1 if conv.groups == 1 else 2)
    products = pixels * conv.filters * (2 if conv.copies_windows else height.taps + 2)
    if tile.looped and width.outputs % tile.columns:
        products += 2 * width.outputs * conv.filters  # A row's pieces, and the row they make.
    numbers = tile.images * blocks * conv.channels + lowered + windows + products
    index_bytes = 4 * tile.columns * (width.taps + tile.rows * height.taps)
    if tile.looped:  # The loop runs over a vector of its step numbers.
        batch = conv.batch if isinstance(conv.batch, int) else 1
        index_bytes += 4 * batch * height.outputs * width.outputs // max(pixels, 1)
    return numbers * conv.itemsize + index_bytes + (0 if conv.copies_windows else conv.kernel_bytes)


def choose_tile(conv: Convolution) -> Tile:
    """The largest tile under the workspace limit or, with no limit, a lean one that is fast."""
    whole = Tile(conv.batch, conv.height.outputs, conv.width.outputs)
    if conv.max_workspace_bytes is not None:
        return _tile_under_limit(conv, whole, conv.max_workspace_bytes)
    if conv.algorithm != "auto" or not all(isinstance(n, int) for n in (whole.rows, whole.columns)):
        return whole

    # Joining tiles copies the output once, which pays only if the lowering is larger than that.
    is_pointwise = conv.height.taps == conv.width.taps == 1
    if is_pointwise or conv.height.taps * conv.strip <= conv.filters:
        return whole

    # Every tile reads the whole kernel again, so none should be smaller than the kernel.
    least_bytes = max(_MIN_TILE_BYTES, conv.kernel_bytes)
    batch = conv.batch if isinstance(conv.batch, int) else _ASSUMED_BATCH
    image_bytes = workspace_bytes(conv, replace(whole, images=2))
    image_bytes -= workspace_bytes(conv, replace(whole, images=1))
    if isinstance(conv.batch, int) and batch >= _MIN_LOOPED_BATCH:
        images = next((n for n in _divisors(batch) if n * image_bytes >= least_bytes), batch)
        if batch // images >= _MIN_LOOPED_BATCH:
            return replace(whole, images=images, looped=True)

    output_bytes = whole.rows * whole.columns * conv.filters * conv.itemsize
    bands = min(
        _MAX_UNROLLED, image_bytes // (2 * output_bytes), batch * image_bytes // least_bytes
    )
    return replace(whole, rows=math.ceil(whole.rows / max(bands, 1)))


def _tile_under_limit(conv: Convolution, whole: Tile, limit: int) -> Tile:
    if isinstance(conv.batch, int) and workspace_bytes(conv, whole) <= limit:
        return whole
    # Only these shapes are contiguous in the output, so that a loop can write them in place.
    batches = _divisors(conv.batch) if isinstance(conv.batch, int) else [1]
    pieces = {math.ceil(whole.columns / n) for n in range(2, _MAX_UNROLLED + 1)}
    growing = [
        *(Tile(1, 1, columns, True) for columns in sorted({*_divisors(whole.columns), *pieces})),
        *(Tile(1, rows, whole.columns, True) for rows in _divisors(whole.rows)),
        *(Tile(images, whole.rows, whole.columns, True) for images in batches),
    ]
    fitting = [tile for tile in growing if workspace_bytes(conv, tile) <= limit]
    return fitting[-1] if fitting else min(growing, key=lambda tile: workspace_bytes(conv, tile))


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
