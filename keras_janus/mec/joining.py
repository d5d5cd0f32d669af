"""Joining tiles into one output without a second copy of it, which each runtime does its own way.

XLA writes a slice in place. So does TFLite, but not inside a loop. TensorFlow alone does so only
with an operation that neither of the others has.
"""

import math
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from keras import ops

from keras_janus.mec import blocks
from keras_janus.mec.tiling import Convolution, Origin, Size, Tile, choose_tile

Tensor = Any
Compute = Callable[..., Tensor]
"""Gives a tile's outputs from its convolution, origin and shape, then the operands."""

MAX_UNROLLED = 512  # Every tile adds to the time that converting takes, and to the file.


def join(compute: Compute, conv: Convolution, *operands: Tensor) -> Tensor:
    """The whole output, from the tiles of `conv`. The first operand is the input."""
    tile = choose_tile(conv)
    if not tile.looped:
        return _concatenate(compute, conv, tile, *operands)
    if conv.runtime == "xla":
        return _update_slices(compute, conv, tile, *operands)
    if conv.runtime == "portable":
        return _stack(compute, conv, tile, *operands)
    if conv.runtime == "tflite":
        if blocks.count(tile, conv) > MAX_UNROLLED:
            return join(compute, replace(conv, runtime="portable"), *operands)
        return _update_slices_unrolled(compute, conv, tile, *operands)
    if conv.runtime == "eager":
        return _write_in_place(compute, conv, tile, *operands)
    return _in_place_or_portable(compute, conv, *operands)


def _in_place_or_portable(compute: Compute, conv: Convolution, *operands: Tensor) -> Tensor:
    """Calls a portable function, which TensorFlow swaps for one that writes in place.

    Its graph optimizer picks among the functions of one `api_implements` name. Converters do not.
    """
    import tensorflow as tf

    def sized(inputs: Tensor) -> Convolution:
        return replace(conv, batch=ops.shape(inputs)[0])

    def in_place(*tensors: Tensor) -> Tensor:
        own = sized(tensors[0])
        return _write_in_place(compute, own, choose_tile(own), *tensors)

    def portable(*tensors: Tensor) -> Tensor:
        return join(compute, replace(sized(tensors[0]), runtime="portable"), *tensors)

    name = f"mec_{uuid.uuid4().hex}"

    def traced(function: Callable[..., Tensor], **attributes: str) -> Any:
        attributes["api_implements"] = name
        graph = tf.function(function, autograph=False, experimental_attributes=attributes)
        return graph.get_concrete_function(*operands)

    traced(in_place, api_preferred_device="CPU").add_to_graph()
    return traced(portable)(*operands)


def _concatenate(compute: Compute, conv: Convolution, tile: Tile, *operands: Tensor) -> Tensor:
    parts: list[Tensor] = []
    for origin, band in blocks.bands(tile, conv):
        parts.append(compute(conv, origin, band, *operands, previous=parts[-1] if parts else None))
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, axis=1)


def _update_slices(compute: Compute, conv: Convolution, tile: Tile, *operands: Tensor) -> Tensor:

    def step(index: Size, outputs: Tensor) -> Tensor:
        origin, _ = blocks.locate(index, tile, conv)
        return _update(outputs, origin, compute(conv, origin, tile, *operands))

    zeros = ops.zeros(conv.output_shape, operands[0].dtype)
    return ops.fori_loop(0, blocks.count(tile, conv), step, zeros)


def _update_slices_unrolled(
    compute: Compute, conv: Convolution, tile: Tile, *operands: Tensor
) -> Tensor:
    import tensorflow as tf

    sizes = zip(tile.shape, conv.output_shape[:3], strict=True)
    widths = [(0, 0 if size is extent else size - extent) for extent, size in sizes]
    # The first tile is padded to full size: the converter would store zeros in the file.
    outputs = blocks.pad(compute(conv, (0, 0, 0), tile, *operands), [*widths, (0, 0)])
    for index in range(1, blocks.count(tile, conv)):
        origin, _ = blocks.locate(index, tile, conv)
        # Without this the converter puts many tiles before the first of their updates.
        with tf.control_dependencies([outputs]):
            inputs = tf.identity(operands[0])
        outputs = _update(outputs, origin, compute(conv, origin, tile, inputs, *operands[1:]))
    return outputs


def _update(outputs: Tensor, origin: Origin, values: Tensor) -> Tensor:
    start = ops.stack([ops.convert_to_tensor(place, "int32") for place in (*origin, 0)])
    return ops.slice_update(outputs, start, values)


def _write_in_place(compute: Compute, conv: Convolution, tile: Tile, *operands: Tensor) -> Tensor:
    import tensorflow as tf

    axis = _cut_axis(tile, conv)
    # Tiles are written in runs: the longest that divide both a tile and the output.
    pixels, extent, size = (
        math.prod(tile.shape[axis + 1 :]),
        tile.shape[axis],
        conv.output_shape[axis],
    )
    if isinstance(size, int):
        pixels *= math.gcd(extent, size)

    def step(index: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        origin, _ = blocks.locate(index, tile, conv)
        values = tf.reshape(compute(conv, origin, tile, *operands), (-1, pixels * conv.filters))
        row = tf.cast(origin[0] * conv.height.outputs + origin[1], "int64")
        first = tf.cast((row * conv.width.outputs + tf.cast(origin[2], "int64")) // pixels, "int32")
        places = tf.range(first, first + math.prod(tile.shape) // pixels)
        return index + 1, tf.raw_ops.InplaceUpdate(x=outputs, i=places, v=values)

    # Unlike zeros, `Empty` is never shared with another layer, or with the next call.
    shape = (math.prod(conv.output_shape[:3]) // pixels, pixels * conv.filters)
    empty, count = tf.raw_ops.Empty(shape=shape, dtype=operands[0].dtype), blocks.count(tile, conv)
    at_once = 1 if conv.max_workspace_bytes else 2  # A second tile keeps a second core busy.
    _, outputs = tf.while_loop(
        lambda i, _: i < count, step, (0, empty), parallel_iterations=at_once
    )
    return tf.reshape(outputs, conv.output_shape)


def _stack(compute: Compute, conv: Convolution, tile: Tile, *operands: Tensor) -> Tensor:
    """Collects the tiles and then copies them together."""
    import tensorflow as tf

    def step(index: Tensor) -> Tensor:
        return compute(conv, blocks.locate(index, tile, conv)[0], tile, *operands)

    steps = tf.range(blocks.count(tile, conv))
    tiles = tf.map_fn(step, steps, fn_output_signature=operands[0].dtype, parallel_iterations=1)
    axis = _cut_axis(tile, conv)
    extent, size = tile.shape[axis], conv.output_shape[axis]
    if not (blocks.is_zero(extent - 1) or blocks.is_zero(size % extent)):
        # Leave out what the last tile repeats.
        repeated, places = -size % extent, tf.range(size)
        places += tf.where(places < size + repeated - extent, 0, repeated)
        shape = (*conv.output_shape[:axis], size + repeated, *conv.output_shape[axis + 1 :])
        tiles = tf.gather(tf.reshape(tiles, shape), places, axis=axis)
    return tf.reshape(tiles, conv.output_shape)


def _cut_axis(tile: Tile, conv: Convolution) -> int:
    """The last axis along which a tile is less than the output."""
    if tile.columns < conv.width.outputs:
        return 2
    return 1 if tile.rows < conv.height.outputs else 0
