"""MEC's lowering of one block of the input, and the matrix products over it.

A block is channels-last and already padded: it holds exactly what its tile of outputs reads.
MEC (Cho and Brand, arXiv 1706.06873) copies, for each output column, one strip of the block's
full height. Vertically adjacent windows then overlap in the copy, where im2col repeats them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import ops

from keras_janus.mec.tiling import Axis, Convolution, Size, Tile

Tensor = Any


def lower(block: Tensor, conv: Convolution, tile: Tile) -> Tensor:
    """The paper's matrix L: `[images, output columns, block rows * kernel columns * channels]`."""
    rows = block.shape[1]
    strips = _strips(block, conv.width, tile.columns)
    strips = _reshape(strips, (tile.images, rows, tile.columns, conv.strip))
    strips = ops.transpose(strips, (0, 2, 1, 3))
    return _reshape(strips, (tile.images, tile.columns, rows * conv.strip))


def split_kernel(kernel: Tensor, conv: Convolution) -> list[Tensor]:
    """The part of the kernel that each of a tile's products takes. Cut once, for all tiles."""
    if conv.copies_windows:
        return [ops.reshape(kernel, (-1, conv.filters))]
    return ops.split(ops.reshape(kernel, (-1, conv.filters)), conv.height.taps)


def convolve_block(
    block: Tensor, kernels: list[Tensor], bias: Tensor | None, conv: Convolution, tile: Tile
) -> Tensor:
    """The tile's outputs, `[images, rows, columns, filters]`."""
    if conv.algorithm == "solution_a":
        return _biased(_solution_a(block, kernels[0], conv, tile), bias)
    if conv.algorithm == "solution_b":
        return _biased(_solution_b(block, kernels[0], conv, tile), bias)
    if conv.copies_windows:
        product = _biased(_multiply(_windows(block, conv, tile), kernels[0], conv), bias)
        return _reshape(product, (tile.images, tile.rows, tile.columns, conv.filters))
    total = None
    for tap, matrix in _kernel_row_views(block, conv, tile):
        product = _multiply(matrix, kernels[tap], conv)
        total = _biased(product, bias) if total is None else total + product
    total = _reshape(total, (tile.rows, tile.images, tile.columns, conv.filters))
    return ops.transpose(total, (1, 0, 2, 3))


def kernel_gradient(block: Tensor, upstream: Tensor, conv: Convolution, tile: Tile) -> Tensor:
    """One tile's share of the kernel's gradient, given the gradient of its outputs."""
    if conv.copies_windows:
        upstream = ops.reshape(upstream, (-1, conv.filters))
        gradient = _correlate(_windows(block, conv, tile), upstream, conv)
    else:
        upstream = ops.reshape(ops.transpose(upstream, (1, 0, 2, 3)), (-1, conv.filters))
        views = _kernel_row_views(block, conv, tile)
        by_tap = {tap: _correlate(matrix, upstream, conv) for tap, matrix in views}
        gradient = ops.concatenate([by_tap[tap] for tap in sorted(by_tap)])
    return ops.reshape(gradient, (conv.height.taps, conv.width.taps, -1, conv.filters))


def _solution_a(block: Tensor, kernel: Tensor, conv: Convolution, tile: Tile) -> Tensor:
    """One product per output row over the whole batch, then a reordering."""
    products = [
        _multiply(ops.reshape(window, (-1, window.shape[-1])), kernel, conv)
        for window in _output_row_windows(block, conv, tile)
    ]
    outputs = _reshape(ops.stack(products), (tile.rows, tile.images, tile.columns, conv.filters))
    return ops.transpose(outputs, (1, 0, 2, 3))


def _solution_b(block: Tensor, kernel: Tensor, conv: Convolution, tile: Tile) -> Tensor:
    """One product per output row and image, batched, which land in the output's own order."""
    windows = _output_row_windows(block, conv, tile)
    return ops.stack([_multiply(window, kernel, conv) for window in windows], axis=1)


def _output_row_windows(block: Tensor, conv: Convolution, tile: Tile) -> Iterator[Tensor]:
    """For each output row, its window of L: `[images, columns, kernel rows * strip]`."""
    lowered, height, strip = lower(block, conv, tile), conv.height, conv.strip
    for row in range(tile.rows):
        if height.dilation == 1:
            start = row * height.stride * strip
            yield lowered[:, :, start : start + height.taps * strip]
        else:
            starts = [(row + tap * height.dilation) * strip for tap in range(height.taps)]
            yield ops.concatenate([lowered[:, :, i : i + strip] for i in starts], axis=-1)


def _kernel_row_views(block: Tensor, conv: Convolution, tile: Tile) -> Iterator[tuple[int, Tensor]]:
    """For each kernel row, the part of L that it multiplies: `[rows * images * columns, strip]`.

    L is stored height-major here, with the rows of each phase of the stride together. Every part
    is then a slice of the leading axis, which TensorFlow takes without copying.
    """
    height = conv.height
    _, block_rows, block_columns, _ = ops.shape(block)
    for phase in range(min(height.stride, height.taps)):
        taps = range(phase, height.taps, height.stride)
        shifts = [tap * height.dilation // height.stride for tap in taps]
        if height.stride == 1:
            rows = ops.transpose(block, (1, 0, 2, 3))
        else:
            picked = _arange(tile.rows + shifts[-1])[:, None] * height.stride + phase
            rows = ops.reshape(block, (-1, block_columns, conv.channels))
            rows = ops.take(rows, picked + _arange(tile.images) * block_rows, axis=0)
        lowered = _strips(rows, conv.width, tile.columns)
        for tap, shift in zip(taps, shifts, strict=True):
            yield tap, ops.reshape(lowered[shift : shift + tile.rows], (-1, conv.strip))


def _windows(block: Tensor, conv: Convolution, tile: Tile) -> Tensor:
    """The windows of L for every output row: `[images * rows * columns, kernel rows * strip]`."""
    height = conv.height
    if height.taps == 1:
        rows = block if height.stride == 1 else ops.take(block, _reads(height, tile.rows), axis=1)
        return ops.reshape(_strips(rows, conv.width, tile.columns), (-1, conv.strip))
    lowered = _strips(block, conv.width, tile.columns)
    lowered = _reshape(lowered, (tile.images, height.span(tile.rows) * tile.columns, conv.strip))
    rows = _reshape(_reads(height, tile.rows), (-1, 1, height.taps))
    picked = _reshape(rows * tile.columns + _arange(tile.columns)[:, None], (-1,))
    return ops.reshape(ops.take(lowered, picked, axis=1), (-1, height.taps * conv.strip))


def _strips(rows: Tensor, width: Axis, columns: Size) -> Tensor:
    """Lowers along the width: axis 2 becomes `columns * kernel columns` long."""
    if width.taps == width.stride and width.dilation == 1:
        return rows
    return ops.take(rows, _reads(width, columns), axis=2)


def _reads(axis: Axis, outputs: Size) -> Tensor:
    """The positions in a block that each output reads, one output after another."""
    positions = _arange(outputs)[:, None] * axis.stride + _arange(axis.taps) * axis.dilation
    return _reshape(positions, (-1,))


def _arange(stop: Size) -> Tensor:
    """In NumPy where it can be: TensorFlow would work out a large index again on every call."""
    if isinstance(stop, int):
        return np.arange(stop, dtype="int32")
    return ops.arange(0, stop, dtype="int32")


def _reshape(tensor: Tensor, shape: tuple[Size, ...]) -> Tensor:
    """Keeps NumPy's arrays, and the shape a constant if it can: TFLite plans only for those."""
    if isinstance(tensor, np.ndarray):
        return tensor.reshape(shape)
    if sum(not isinstance(size, int) for size in shape) == 1:
        shape = tuple(size if isinstance(size, int) else -1 for size in shape)
    return ops.reshape(tensor, shape)


def _biased(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else ops.add(product, bias)


def _multiply(matrix: Tensor, kernel: Tensor, conv: Convolution) -> Tensor:
    """`[..., pixels, taps * channels]` times the `[taps * depth, filters]` of the kernel."""
    groups, filters = conv.groups, conv.filters
    if groups == 1:
        # A kernel of the matrix's rank keeps the products of a batched matrix apart.
        leading = (1,) * (len(matrix.shape) - 2)
        return ops.matmul(matrix, ops.reshape(kernel, (*leading, -1, filters)))
    kernel = ops.transpose(ops.reshape(kernel, (-1, groups, filters // groups)), (1, 0, 2))
    product = ops.matmul(_by_group(matrix, groups, conv.channels // groups), kernel)
    return _reshape(ops.transpose(product, (1, 0, 2)), (*ops.shape(matrix)[:-1], filters))


def _correlate(matrix: Tensor, upstream: Tensor, conv: Convolution) -> Tensor:
    """The gradient of `_multiply` with respect to its kernel: `[taps * depth, filters]`."""
    if conv.groups == 1:
        return ops.matmul(ops.transpose(matrix), upstream)
    matrix = _by_group(matrix, conv.groups, conv.channels // conv.groups)
    upstream = _by_group(upstream, conv.groups, conv.filters // conv.groups)
    product = ops.matmul(ops.transpose(matrix, (0, 2, 1)), upstream)
    return ops.reshape(ops.transpose(product, (1, 0, 2)), (-1, conv.filters))


def _by_group(matrix: Tensor, groups: int, depth: int) -> Tensor:
    """`[..., taps * groups * depth]` as `[groups, pixels, taps * depth]`."""
    taps = matrix.shape[-1] // (groups * depth)
    matrix = ops.transpose(ops.reshape(matrix, (-1, taps, groups, depth)), (2, 0, 1, 3))
    return ops.reshape(matrix, (groups, -1, taps * depth))
