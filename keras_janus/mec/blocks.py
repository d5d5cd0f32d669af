"""Where each tile of the output lies, and the block of the input that it reads."""

from dataclasses import replace
from typing import Any

from keras import ops

from keras_janus.mec.tiling import Convolution, Origin, Size, Tile, at_least, at_most

Tensor = Any


def bands(tile: Tile, conv: Convolution) -> list[tuple[Origin, Tile]]:
    """The tiles that need no loop: bands of rows across the whole batch, the last maybe shorter."""
    rows = conv.height.outputs
    if not isinstance(rows, int):
        return [((0, 0, 0), tile)]
    tops = range(0, rows, tile.rows)
    return [((0, top, 0), replace(tile, rows=min(tile.rows, rows - top))) for top in tops]


def count(tile: Tile, conv: Convolution) -> Size:
    """How many looped tiles cover the output."""
    deep, down, across = _counts(tile, conv)
    return deep * down * across


def locate(index: Size, tile: Tile, conv: Convolution) -> tuple[Origin, Origin]:
    """A tile's origin, and how far it overlaps the tile before it along each axis.

    All tiles have one shape, so the last along an axis steps back to end with the output.
    """
    _, down, across = counts = _counts(tile, conv)
    places = index // (down * across), index // across % down, index % across
    origin, overlaps = [], []
    for place, number, extent, size in zip(
        places, counts, tile.shape, conv.output_shape[:3], strict=True
    ):
        wanted = 0 if is_zero(number - 1) else place * extent
        divides = is_zero(wanted) or is_zero(extent - 1) or is_zero(size % extent)
        origin.append(wanted if divides else at_most(wanted, size - extent))
        overlaps.append(0 if divides else wanted - origin[-1])
    return tuple(origin), tuple(overlaps)


def is_zero(size: Size) -> bool:
    """Whether a size is known to be zero before the graph runs."""
    return isinstance(size, int) and size == 0


def _counts(tile: Tile, conv: Convolution) -> list[Size]:
    """A tile that takes an unknown batch whole counts once, so that the count stays an int."""
    return [
        1 if extent is size and conv.runtime == "tflite" else (size + extent - 1) // extent
        for extent, size in zip(tile.shape, conv.output_shape[:3], strict=True)
    ]


def read(
    inputs: Tensor, origin: Origin, tile: Tile, conv: Convolution, after: Tensor = None
) -> Tensor:
    """What a tile reads, zeros included, and not before the tensor `after` is computed."""
    block = _read(inputs, origin, tile, conv)
    return block if after is None else block + zero_after(after, block.dtype)


def _read(inputs: Tensor, origin: Origin, tile: Tile, conv: Convolution) -> Tensor:
    """The whole input is never padded for one tile's sake."""
    starts, sizes, pads, offsets, spans = [], [], [], [], []
    for axis, first, outputs in zip(
        (conv.height, conv.width), origin[1:], (tile.rows, tile.columns), strict=True
    ):
        wanted, span = first * axis.stride - axis.before, axis.span(outputs)
        if isinstance(first, int):
            # A band may lie wholly in the padding, so the zeros are capped at its span.
            before = at_most(at_least(-wanted, 0), span)
            after = at_most(at_least(wanted + span - axis.size, 0), span)
            start = at_most(at_least(wanted, 0), axis.size)
            size, offset = span - before - after, 0
        else:
            # A loop body has fixed shapes: read the nearest run inside the image, pad it for
            # either border, and cut the block out of that.
            before, after, size = axis.before, at_least(axis.after, 0), min(span, axis.size)
            start = ops.clip(wanted, 0, axis.size - size) if before or after else wanted
            offset = wanted - start + before if before or after else 0
        starts.append(start)
        sizes.append(size)
        pads.append((before, after))
        offsets.append(offset)
        spans.append(span)
    block = _slice(inputs, (origin[0], *starts), (tile.images, *sizes), tile.looped, conv)
    block = pad(block, [(0, 0), *pads, (0, 0)])
    if all(isinstance(offset, int) for offset in offsets):
        return block
    return ops.slice(block, (0, *offsets, 0), (tile.images, *spans, conv.channels))


def _slice(inputs: Tensor, start: Origin, shape: Origin, looped: bool, conv: Convolution) -> Tensor:
    is_unknown_batch = shape[0] is conv.batch and not isinstance(conv.batch, int)
    if is_unknown_batch and conv.runtime in ("tflite", "portable"):
        # TFLite keeps a plain slice of unknown size outside its arena, and never frees it.
        return inputs[:, start[1] : start[1] + shape[1], start[2] : start[2] + shape[2]]
    if not (looped and is_zero(shape[0] - 1) and conv.runtime == "tensorflow"):
        return ops.slice(inputs, (*start, 0), (*shape, conv.channels))
    # TensorFlow slices a matrix much faster, and whole rows of one without a copy.
    matrix = ops.reshape(inputs, (-1, conv.width.size * conv.channels))
    corner = start[0] * conv.height.size + start[1], start[2] * conv.channels
    block = ops.slice(matrix, corner, (shape[1], shape[2] * conv.channels))
    return ops.reshape(block, (*shape, conv.channels))


def zero_after(previous: Tensor, dtype: Any) -> Tensor:
    """A zero that is not available until `previous` is.

    Runtimes start independent tiles together and then hold all their lowerings at once.
    `keras.ops` has no control dependency, so add a zero that optimizers cannot see through.
    """
    is_positive = ops.cast(previous[:1, :1, :1, :1] > 0, dtype)
    return ops.minimum(ops.sum(is_positive), 0)


def pad(tensor: Tensor, widths: list[tuple[Size, Size]]) -> Tensor:
    if all(is_zero(width) for pair in widths for width in pair):
        return tensor
    return ops.pad(tensor, widths)
