"""The forward and backward passes of a MEC convolution, one tile at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keras import ops

from keras_janus.mec import lowering
from keras_janus.mec.tiling import Axis, Convolution, Size, Tile, choose_tile

Tensor = Any
Origin = tuple[Size, Size, Size]  # A tile's first image, output row and output column.


def convolve(inputs: Tensor, kernel: Tensor, bias: Tensor | None, conv: Convolution) -> Tensor:
    """Convolves channels-last inputs, keeping only them and the kernel for the backward pass.

    Automatic differentiation would keep the lowered matrix, and pad the gradient of each view of
    it back to full size, which adds up to im2col's footprint.
    """

    @ops.custom_gradient
    def differentiable(*operands: Tensor) -> tuple[Tensor, Callable[..., tuple[Tensor, ...]]]:
        def backward(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, ...]:
            upstream = ops.reshape(args[0] if upstream is None else upstream, _output_shape(conv))
            gradients = (
                _input_gradient(upstream, operands[1], conv),
                _kernel_gradient(operands[0], upstream, conv),
            )
            return gradients if bias is None else (*gradients, _bias_gradient(upstream, conv))

        # Without stop_gradient an eager tape holds on to every intermediate all the same.
        return _forward(conv, *map(ops.stop_gradient, operands)), backward

    return differentiable(inputs, kernel) if bias is None else differentiable(inputs, kernel, bias)


def non_negative(size: Size) -> Size:
    """`max(size, 0)`, still an int if `size` is one."""
    return max(size, 0) if isinstance(size, int) else ops.maximum(size, 0)


def _forward(conv: Convolution, inputs: Tensor, kernel: Tensor, bias: Tensor = None) -> Tensor:
    tile = choose_tile(conv)

    def step(index: Size) -> Tensor:
        parts: list[Tensor] = []
        for origin, part in _unrolled(index, tile, conv):
            block = _after(parts[-1] if parts else None, _block(inputs, origin, part, conv))
            parts.append(lowering.convolve_block(block, kernel, bias, conv, part))
        return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=2 if tile.looped else 1)

    if not tile.looped:
        return step(0)
    steps = ops.map(step, ops.arange(0, _step_count(tile, conv), dtype="int32"))
    return ops.reshape(steps, _output_shape(conv))


def _kernel_gradient(inputs: Tensor, upstream: Tensor, conv: Convolution) -> Tensor:
    conv, dtype = replace(conv, algorithm="auto"), _sum_dtype(conv)
    tile = choose_tile(conv)

    def step(index: Size, total: Tensor | None) -> Tensor:
        for origin, part in _unrolled(index, tile, conv):
            block = _after(total, _block(inputs, origin, part, conv))
            shape = (part.images, part.rows, part.columns, conv.filters)
            seen = ops.slice(upstream, (*origin, 0), shape)
            share = ops.cast(lowering.kernel_gradient(block, seen, conv, part), dtype)
            total = share if total is None else total + share
        return total

    if not tile.looped:
        return ops.cast(step(0, None), upstream.dtype)
    shape = (conv.height.taps, conv.width.taps, conv.channels // conv.groups, conv.filters)
    total = ops.fori_loop(0, _step_count(tile, conv), step, ops.zeros(shape, dtype))
    return ops.cast(total, upstream.dtype)


def _bias_gradient(upstream: Tensor, conv: Convolution) -> Tensor:
    pixels = ops.cast(ops.reshape(upstream, (-1, conv.filters)), _sum_dtype(conv))
    return ops.cast(ops.sum(pixels, axis=0), upstream.dtype)


def _sum_dtype(conv: Convolution) -> str:
    """Half precision would lose the later terms of a long sum against its running total."""
    return "float64" if conv.itemsize == 8 else "float32"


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
    gradient = _forward(transposed, upstream, kernel)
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
    input_shape = (conv.batch, conv.height.size, conv.width.size, conv.channels)
    return ops.slice(gradient, (0, top, left, 0), input_shape)


def _transposed(axis: Axis) -> Axis:
    if axis.stride == 1:
        before = axis.span(1) - 1 - axis.before
        return replace(axis, size=axis.outputs, outputs=axis.size, before=before)
    taps = (axis.taps + axis.stride - 1) // axis.stride
    outputs = (axis.before + axis.size + axis.stride - 1) // axis.stride
    return Axis(axis.outputs, outputs, before=taps - 1, taps=taps, stride=1, dilation=1)


def _output_shape(conv: Convolution) -> tuple[Size, ...]:
    return conv.batch, conv.height.outputs, conv.width.outputs, conv.filters


def _step_count(tile: Tile, conv: Convolution) -> Size:
    down, across = _steps_per_image(tile, conv)
    return conv.batch // tile.images * down * across


def _steps_per_image(tile: Tile, conv: Convolution) -> tuple[int, int]:
    across, remainder = divmod(conv.width.outputs, tile.columns)
    return conv.height.outputs // tile.rows, 1 if remainder else across


def _unrolled(index: Size, tile: Tile, conv: Convolution) -> list[tuple[Origin, Tile]]:
    """The tiles of one step of the loop, or all of them if there is no loop."""
    rows, columns = conv.height.outputs, conv.width.outputs
    if not tile.looped:
        if not isinstance(rows, int):
            return [((0, 0, 0), tile)]
        tops = range(0, rows, tile.rows)
        return [((0, top, 0), replace(tile, rows=min(tile.rows, rows - top))) for top in tops]
    down, across = _steps_per_image(tile, conv)
    image = index // (down * across) * tile.images
    top = index // across % down * tile.rows if down > 1 else 0
    if across > 1:
        return [((image, top, index % across * tile.columns), tile)]
    return [
        ((image, top, left), replace(tile, columns=min(tile.columns, columns - left)))
        for left in range(0, columns, tile.columns)
    ]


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


def _after(previous: Tensor | None, block: Tensor) -> Tensor:
    """The block, not available until `previous` is.

    Runtimes start independent tiles together and then hold all their lowerings at once.
    `keras.ops` has no control dependency, so add a zero that optimizers cannot see through.
    """
    if previous is None:
        return block
    is_positive = ops.cast(previous[:1, :1, :1, :1] > 0, block.dtype)
    return block + ops.minimum(ops.sum(is_positive), 0)


def _pad(tensor: Tensor, widths: list[tuple[Size, Size]]) -> Tensor:
    if all(isinstance(width, int) and width == 0 for pair in widths for width in pair):
        return tensor
    return ops.pad(tensor, widths)
