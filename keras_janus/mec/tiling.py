"""The geometry of a convolution, and how to cut its output into tiles that are lowered in turn.

Tiles are sized and joined differently for each runtime that a layer may be traced for.
"""

import bisect
import math
import traceback
from dataclasses import dataclass, replace
from typing import Any, Literal

import keras
from keras import ops

Runtime = Literal["eager", "tensorflow", "xla", "tflite", "portable"]
"""A portable graph runs anywhere, and holds a second copy of the output to join its tiles."""

Size = Any  # An int, or a scalar tensor where the size is not known until run time.
Origin = tuple[Size, ...]  # A tile's first image, output row and output column.

# Tuned with benchmarks/mec.py. Smaller tiles lose more to per-operation overhead than they gain
# from the cache, and every band makes the graph longer.
_MIN_BAND_BYTES = 4 << 20
_MAX_BANDS = 8
_LOOPED_TILE_BYTES = 16 << 20
_MIN_LOOPED_TILES = 4
_ASSUMED_BATCH = 8
_MAX_IMAGES = 1 << 16


def at_least(size: Size, least: Size) -> Size:
    """The larger of two sizes, still an int if both are."""
    are_ints = isinstance(size, int) and isinstance(least, int)
    return max(size, least) if are_ints else ops.maximum(size, least)


def at_most(size: Size, most: Size) -> Size:
    """The smaller of two sizes, still an int if both are."""
    are_ints = isinstance(size, int) and isinstance(most, int)
    return min(size, most) if are_ints else ops.minimum(size, most)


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
    runtime: Runtime = "xla"

    @property
    def output_shape(self) -> tuple[Size, ...]:
        return self.batch, self.height.outputs, self.width.outputs, self.filters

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
        # TFLite has no views, and a limit's many tiles are all written out, so keep them short.
        if self.max_workspace_bytes and self.runtime == "tflite":
            return True
        # XLA copies the kernel to split it into rows, which must not use up the workspace.
        if self.max_workspace_bytes and self.kernel_bytes > self.max_workspace_bytes // 4:
            return True
        # With few channels, copying a strip costs less than writing and adding a partial output.
        return self.strip < self.filters


@dataclass(frozen=True)
class Tile:
    """How much of the output is computed at once.

    A looped tile is some whole images, some whole rows of one image, or a part of one row. With no
    loop, a tile is a band of rows across the whole batch.
    """

    images: Size
    rows: Size
    columns: Size
    looped: bool = False

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.images, self.rows, self.columns


def workspace_bytes(conv: Convolution, tile: Tile) -> int:
    """An upper bound on the temporary tensors that a tile holds at one time."""
    height, width = conv.height, conv.width
    pixels = tile.images * tile.rows * tile.columns
    rows, columns = height.span(tile.rows), width.span(tile.columns)
    # The block as read and as reordered, then as padded for either border and as cut to size.
    blocks = 2 * rows * columns
    if height.before or width.before or max(height.after, width.after) > 0:
        blocks += 2 * (rows + height.span(1)) * (columns + width.span(1))
    blocks *= tile.images * conv.channels
    lowered = tile.images * rows * tile.columns * conv.strip
    windows = pixels * height.taps * conv.strip * (1 if conv.groups == 1 else 2)
    product = pixels * conv.filters
    products = product * (2 if conv.copies_windows else height.taps + 2)
    if conv.runtime != "tensorflow" or conv.groups > 1 or conv.algorithm != "auto":
        # As if nothing were freed or fused. XLA copies even the windows that are views.
        numbers = blocks + lowered + windows + products
    elif conv.copies_windows:
        numbers = blocks + windows + max(lowered, product)  # The two are never held together.
    else:
        numbers = blocks + lowered + products - product
    index_bytes = 4 * tile.columns * (width.taps + tile.rows * height.taps)
    return numbers * conv.itemsize + index_bytes + (0 if conv.copies_windows else conv.kernel_bytes)


def least_workspace_bytes(conv: Convolution) -> int:
    """The lowest limit that every runtime can keep to."""
    return workspace_bytes(replace(conv, runtime="xla"), Tile(1, 1, 1))


def choose_tile(conv: Convolution) -> Tile:
    """The largest tile under the workspace limit or, with no limit, a lean one that is fast."""
    whole = Tile(conv.batch, conv.height.outputs, conv.width.outputs)
    is_known, limit = isinstance(conv.batch, int), conv.max_workspace_bytes
    if limit is not None:
        fits = is_known and workspace_bytes(conv, whole) <= limit
        return whole if fits else _largest_tile(conv, limit)
    if conv.algorithm != "auto" or not all(isinstance(n, int) for n in (whole.rows, whole.columns)):
        return whole

    # Joining tiles copies the output once, which pays only if the lowering is larger than that.
    is_pointwise = conv.height.taps == conv.width.taps == 1
    if is_pointwise or conv.height.taps * conv.strip <= conv.filters:
        return whole

    batch = conv.batch if is_known else _ASSUMED_BATCH
    roomy = replace(conv, runtime="xla")
    image_bytes = workspace_bytes(roomy, replace(whole, images=2))
    image_bytes -= workspace_bytes(roomy, replace(whole, images=1))
    # Every tile reads the whole kernel again, so none should be smaller than the kernel.
    if conv.runtime == "tensorflow" or (conv.runtime != "tflite" and is_known):
        images = max(1, max(_LOOPED_TILE_BYTES, conv.kernel_bytes) // image_bytes)
        if not is_known or batch >= _MIN_LOOPED_TILES * images:
            return replace(whole, images=_even(images, conv.batch), looped=True)

    output_bytes = whole.rows * whole.columns * conv.filters * conv.itemsize
    least_bytes = max(_MIN_BAND_BYTES, conv.kernel_bytes)
    if conv.runtime == "tensorflow" and not conv.copies_windows:
        least_bytes *= 2  # It takes no memory for the windows.
    bands = min(_MAX_BANDS, image_bytes // (2 * output_bytes), batch * image_bytes // least_bytes)
    return replace(whole, rows=math.ceil(whole.rows / max(bands, 1)))


def _largest_tile(conv: Convolution, limit: int) -> Tile:
    """Grows a tile along a row, then down the image, then across the batch, while it fits."""
    shape: list[Size] = [1, 1, 1]
    is_known = isinstance(conv.batch, int)
    # Only TensorFlow takes a loop whose shapes depend on the batch size.
    for axis in (2, 1, 0) if is_known or conv.runtime == "tensorflow" else (2, 1):
        size = conv.output_shape[axis]

        def needs(extent: int, axis: int = axis) -> int:
            images, rows, columns = (extent if i == axis else n for i, n in enumerate(shape))
            return workspace_bytes(conv, Tile(images, rows, columns))

        most = size if isinstance(size, int) else _MAX_IMAGES
        extent = max(1, bisect.bisect_right(range(1, most + 1), limit, key=needs))
        shape[axis] = _even(extent, size)
        if extent < most:
            break
    if conv.runtime == "tflite" and not is_known:
        shape[0] = conv.batch  # It has no loop to take the images in turn.
    return Tile(shape[0], shape[1], shape[2], looped=True)


def _even(extent: int, size: Size) -> Size:
    """The least extent that covers `size` in as few tiles as `extent` does."""
    if extent == 1:
        return 1
    count = at_least((size + extent - 1) // extent, 1)
    return at_least((size + count - 1) // count, 1)


def current_runtime() -> Runtime:
    if keras.backend.backend() != "tensorflow":
        return "xla"
    import tensorflow as tf

    if tf.executing_eagerly():
        return "eager"
    if _is_called_from("tensorflow.lite.", "keras.src.export.litert"):
        return "tflite"
    return "xla" if tf.__internal__.get_enclosing_xla_context() else "tensorflow"


def is_saving() -> bool:
    """Whether the graph goes into a SavedModel, and from there to a runtime that is not known."""
    return _is_called_from("tensorflow.python.saved_model.save", "keras.src.export.saved_model")


def _is_called_from(*modules: str) -> bool:
    """Exporters set no flag while they trace, so they are known by the call stack."""
    names = (frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(None))
    return any(name.startswith(modules) for name in names)
