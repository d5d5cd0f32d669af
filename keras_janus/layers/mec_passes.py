"""The forward and backward passes of a MEC convolution, one tile at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keras import ops

from keras_janus.layers import mec_lowering
from keras_janus.layers.mec_tiling import Axis, Convolution, Size, Tile, choose_tile

Tensor = Any
Origin = tuple[Size, Size, Size]  # A tile's first image, output row and output column.


def convolve(inputs: Tensor, kernel: Tensor, conv: Convolution) -> Tensor:
    """Convolves channels-last inputs, keeping only them and the kernel for the backward pass.

    Automatic differentiation would keep the lowered matrix, and pad the gradient of each view of
    it back to full size, which adds up to im2col's footprint.
    """

    @ops.custom_gradient
    def differentiable(inputs: Tensor, kernel: Tensor) -> tuple[Tensor, Callable[..., Any]]:
        def backward(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, Tensor]:
            upstream = ops.convert_to_tensor(args[0] if upstream is None else upstream)
            upstream = ops.reshape(upstream, _output_shape(conv))
            return _input_gradient(upstream, kernel, conv), _kernel_gradient(inputs, upstream, conv)

        # Without stop_gradient an eager tape holds on to every intermediate all the same.
        return _forward(ops.stop_gradient(inputs), ops.stop_gradient(kernel), conv), backward

    return differentiable(inputs, kernel)


def non_negative(size: Size) -> Size:
    """`max(size, 0)`, still an int if `size` is one."""
    return max(size, 0) if isinstance(size, int) else ops.maximum(size, 0)


def _forward(inputs: Tensor, kernel: Tensor, conv: Convolution) -> Tensor:
    def compute(origin: Origin, tile: Tile) -> Tensor:
        return mec_lowering.convolve_block(_block(inputs, origin, tile, conv), kernel, conv, tile)

    tile = choose_tile(conv)
    if tile.looped:
        indices = ops.arange(0, _count(tile, conv), dtype="int32")
        tiles = ops.map(lambda index: compute(_origin(index, tile, conv), tile), indices)
        return ops.reshape(tiles, _output_shape(conv))
    bands = [compute(origin, band) for origin, band in _bands(tile, conv)]
    return bands[0] if len(bands) == 1 else ops.concatenate(bands, axis=1)


def _kernel_gradient(inputs: Tensor, upstream: Tensor, conv: Convolution) -> Tensor:
    # Half precision would lose the later tiles' shares against the running total.
    dtype = "float32" if conv.itemsize < 4 else upstream.dtype

    def share(origin: Origin, tile: Tile) -> Tensor:
        shape = (tile.images, tile.rows, tile.columns, conv.filters)
        part = ops.slice(upstream, (*origin, 0), shape)
        block = _block(inputs, origin, tile, conv)
        return ops.cast(mec_lowering.kernel_gradient(block, part, conv, tile), dtype)

    tile = choose_tile(replace(conv, algorithm="auto"))
    if tile.looped:
        shape = (conv.height.taps, conv.width.taps, conv.channels // conv.groups, conv.filters)
        total = ops.fori_loop(
            0,
            _count(tile, conv),
            lambda index, total: total + share(_origin(index, tile, conv), tile),
            ops.zeros(shape, dtype),
        )
    else:
        shares = (share(origin, band) for origin, band in _bands(tile, conv))
        total = sum(shares, next(shares))
    return ops.cast(total, upstream.dtype)


def _input_gradient(upstream: Tensor, kernel: Tensor, conv: Convolution) -> Tensor:
    """The transposed convolution, as a MEC convolution of stride 1 with the flipped kernel.

    Inputs at the same phase of the stride meet the same taps, so each phase becomes a set of
    filters, and the results are interleaved. No zeros are inserted between the gradients.
    """
    height, width = _transposed(conv.height), _transposed(conv.width)
    row_phases, column_phases = (min(axis.stride, axis.taps) for axis in (conv.height, conv.width))
    depth, fan_out = conv.channels // conv.groups, conv.filters // conv.groups

    extra_rows = height.taps * row_phases - conv.height.taps
    extra_columns = width.taps * column_phases - conv.width.taps
    kernel = _pad(kernel, [(0, extra_rows), (0, extra_columns), (0, 0), (0, 0)])
    shape = (height.taps, row_phases, width.taps, column_phases * depth, conv.groups, fan_out)
    kernel = ops.transpose(ops.reshape(kernel, shape), (0, 2, 5, 4, 1, 3))
    kernel = ops.flip(ops.reshape(kernel, (height.taps * width.taps, -1)), axis=0)
    kernel = ops.reshape(kernel, (height.taps, width.taps, fan_out, -1))

    filters = row_phases * column_phases * conv.channels
    transposed = replace(
        conv, height=height, width=width, channels=conv.filters, filters=filters, algorithm="auto"
    )
    gradient = _forward(upstream, kernel, transposed)
    if conv.height.stride == conv.width.stride == 1:
        return gradient

    shape = (-1, width.outputs, conv.groups, row_phases, column_phases, depth)
    gradient = ops.transpose(ops.reshape(gradient, shape), (0, 3, 1, 4, 2, 5))
    gradient = ops.reshape(gradient, (-1, row_phases, width.outputs, column_phases, conv.channels))
    unread_rows, unread_columns = conv.height.stride - row_phases, conv.width.stride - column_phases
    gradient = _pad(gradient, [(0, 0), (0, unread_rows), (0, 0), (0, unread_columns), (0, 0)])
    rows, columns = height.outputs * conv.height.stride, width.outputs * conv.width.stride
    gradient = ops.reshape(gradient, (conv.batch, rows, columns, conv.channels))
    top, left = (0 if axis.stride == 1 else axis.before for axis in (conv.height, conv.width))
    shape = (conv.batch, conv.height.size, conv.width.size, conv.channels)
    return ops.slice(gradient, (0, top, left, 0), shape)


def _transposed(axis: Axis) -> Axis:
    if axis.stride == 1:
        before = axis.span(1) - 1 - axis.before
        return replace(axis, size=axis.outputs, outputs=axis.size, before=before)
    taps = (axis.taps + axis.stride - 1) // axis.stride
    outputs = (axis.before + axis.size + axis.stride - 1) // axis.stride
    return Axis(axis.outputs, outputs, before=taps - 1, taps=taps, stride=1, dilation=1)


def _output_shape(conv: Convolution) -> tuple[Size, ...]:
    return conv.batch, conv.height.outputs, conv.width.outputs, conv.filters


def _bands(tile: Tile, conv: Convolution) -> list[tuple[Origin, Tile]]:
    rows = conv.height.outputs
    if not isinstance(rows, int):
        return [((0, 0, 0), tile)]
    starts = range(0, rows, tile.rows)
    return [((0, row, 0), replace(tile, rows=min(tile.rows, rows - row))) for row in starts]


def _count(tile: Tile, conv: Convolution) -> Size:
    per_image = (conv.height.outputs // tile.rows) * (conv.width.outputs // tile.columns)
    return conv.batch // tile.images * per_image


def _origin(index: Tensor, tile: Tile, conv: Convolution) -> Origin:
    down, across = conv.height.outputs // tile.rows, conv.width.outputs // tile.columns
    return (
        index // (down * across) * tile.images,
        index // across % down * tile.rows if down > 1 else 0,
        index % across * tile.columns if across > 1 else 0,
    )


def _block(inputs: Tensor, origin: Origin, tile: Tile, conv: Convolution) -> Tensor:
    """What a tile reads, zeros included. The whole input is never padded for one tile's sake."""
    starts, sizes, pads, offsets, spans = [], [], [], [], []
    for axis, first, outputs in zip(
        (conv.height, conv.width), origin[1:], (tile.rows, tile.columns), strict=True
    ):
        wanted, span = first * axis.stride - axis.before, axis.span(outputs)
        if isinstance(first, int):
            # A band may lie wholly in the padding, so the zeros are capped at its span.
            before = span - non_negative(span - non_negative(-wanted))
            after = span - non_negative(span - non_negative(wanted + span - axis.size))
            start = axis.size - non_negative(axis.size - non_negative(wanted))
            size, offset = span - before - after, 0
        else:
            # A loop body has fixed shapes: read the nearest run inside the image, pad it for
            # either border, and cut the block out of that.
            before, after, size = axis.before, non_negative(axis.after), min(span, axis.size)
            start = ops.clip(wanted, 0, axis.size - size)
            offset = wanted - start + before if before or after else 0
        starts.append(start)
        sizes.append(size)
        pads.append((before, after))
        offsets.append(offset)
        spans.append(span)
    block = ops.slice(inputs, (origin[0], *starts, 0), (tile.images, *sizes, conv.channels))
    block = _pad(block, [(0, 0), *pads, (0, 0)])
    if all(isinstance(offset, int) for offset in offsets):
        return block
    return ops.slice(block, (0, *offsets, 0), (tile.images, *spans, conv.channels))


def _pad(tensor: Tensor, widths: list[tuple[Size, Size]]) -> Tensor:
    if all(isinstance(width, int) and width == 0 for pair in widths for width in pair):
        return tensor
    return ops.pad(tensor, widths)
