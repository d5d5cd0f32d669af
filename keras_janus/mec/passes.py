"""The forward and backward passes of a MEC convolution, one tile at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keras import ops

from keras_janus.mec import blocks, joining, lowering
from keras_janus.mec.tiling import Axis, Convolution, Origin, Runtime, Size, Tile, choose_tile

Tensor = Any


def convolve(inputs: Tensor, kernel: Tensor, bias: Tensor | None, conv: Convolution) -> Tensor:
    """Convolves channels-last inputs, keeping only them and the kernel for the backward pass.

    Automatic differentiation would keep the lowered matrix, and pad the gradient of each view of
    it back to full size, which adds up to im2col's footprint.
    """

    @ops.custom_gradient
    def differentiable(*operands: Tensor) -> tuple[Tensor, Callable[..., tuple[Tensor, ...]]]:
        def backward(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, ...]:
            upstream = ops.reshape(args[0] if upstream is None else upstream, conv.output_shape)
            gradients = (
                _input_gradient(upstream, operands[1], conv),
                _kernel_gradient(operands[0], upstream, conv),
            )
            return gradients if bias is None else (*gradients, _bias_gradient(upstream, conv))

        # Without stop_gradient an eager tape holds on to every intermediate all the same.
        return _forward(conv, *map(ops.stop_gradient, operands)), backward

    return differentiable(inputs, kernel) if bias is None else differentiable(inputs, kernel, bias)


def _forward(conv: Convolution, inputs: Tensor, kernel: Tensor, bias: Tensor = None) -> Tensor:
    operands = [inputs, *lowering.split_kernel(kernel, conv), *([] if bias is None else [bias])]

    def compute(
        conv: Convolution,
        origin: Origin,
        tile: Tile,
        inputs: Tensor,
        *weights: Tensor,
        previous: Tensor = None,
    ) -> Tensor:
        kernels, shift = (weights, None) if bias is None else (weights[:-1], weights[-1])
        block = blocks.read(inputs, origin, tile, conv, after=previous)
        return lowering.convolve_block(block, list(kernels), shift, conv, tile)

    return joining.join(compute, conv, *operands)


def _kernel_gradient(inputs: Tensor, upstream: Tensor, conv: Convolution) -> Tensor:
    # No output is joined here, and a portable graph's loop has fixed shapes.
    runtime: Runtime = "xla" if conv.runtime == "xla" else "portable"
    conv, dtype = replace(conv, algorithm="auto", runtime=runtime), _sum_dtype(conv)
    tile = choose_tile(conv)

    def share(origin: Origin, part: Tile, overlaps: Origin = (), previous: Tensor = None) -> Tensor:
        block = blocks.read(inputs, origin, part, conv, after=previous)
        seen = ops.slice(upstream, (*origin, 0), (*part.shape, conv.filters))
        for axis, overlap in enumerate(overlaps):
            if not isinstance(overlap, int):  # What two tiles share counts once.
                is_new = ops.arange(0, part.shape[axis], dtype="int32") >= overlap
                seen = ops.where(ops.reshape(is_new, (-1, *[1] * (3 - axis))), seen, 0)
        return ops.cast(lowering.kernel_gradient(block, seen, conv, part), dtype)

    def step(index: Size, total: Tensor) -> Tensor:
        origin, overlaps = blocks.locate(index + blocks.zero_after(total, "int32"), tile, conv)
        return total + share(origin, tile, overlaps)

    if tile.looped:
        shape = (conv.height.taps, conv.width.taps, conv.channels // conv.groups, conv.filters)
        total = ops.fori_loop(0, blocks.count(tile, conv), step, ops.zeros(shape, dtype))
    else:
        total = None
        for origin, part in blocks.bands(tile, conv):
            added = share(origin, part, previous=total)
            total = added if total is None else total + added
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
    kernel = blocks.pad(kernel, [(0, extra_rows), (0, extra_columns), (0, 0), (0, 0)])
    shape = (height.taps, row_phases, width.taps, column_phases * depth, conv.groups, fan_out)
    kernel = ops.transpose(ops.reshape(kernel, shape), (0, 2, 5, 4, 1, 3))
    kernel = ops.flip(ops.reshape(kernel, (height.taps * width.taps, -1)), axis=0)
    kernel = ops.reshape(kernel, (height.taps, width.taps, fan_out, -1))

    filters = row_phases * column_phases * conv.channels
    transposed = replace(
        conv, height=height, width=width, channels=conv.filters, filters=filters, algorithm="auto"
    )
    if conv.runtime == "tflite":  # The converter traces gradients too; a loop is quick to trace.
        transposed = replace(transposed, runtime="portable")
    if transposed.runtime in ("xla", "portable"):
        gradient = _forward(transposed, upstream, kernel)
    else:  # A second derivative cannot pass through tiles that are written in place.
        gradient = convolve(upstream, kernel, None, transposed)
    if conv.height.stride == conv.width.stride == 1:
        return gradient

    shape = (-1, width.outputs, conv.groups, row_phases, column_phases, depth)
    gradient = ops.transpose(ops.reshape(gradient, shape), (0, 3, 1, 4, 2, 5))
    gradient = ops.reshape(gradient, (-1, row_phases, width.outputs, column_phases, conv.channels))
    unread_rows, unread_columns = conv.height.stride - row_phases, conv.width.stride - column_phases
    gradient = blocks.pad(gradient, [(0, 0), (0, unread_rows), (0, 0), (0, unread_columns), (0, 0)])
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
