"""A `Conv2D` that computes with MEC's compact lowering."""

import warnings
from typing import Any

import keras
from keras import ops

from keras_janus.core import checks
from keras_janus.mec import blocks, joining, passes
from keras_janus.mec.tiling import (
    Axis,
    Convolution,
    Size,
    at_least,
    choose_tile,
    current_runtime,
    is_saving,
    least_workspace_bytes,
)

_ALGORITHMS = ("auto", "paper", "solution_a", "solution_b")
_ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@keras.saving.register_keras_serializable(package="keras_janus")
class MECConv2D(keras.layers.Conv2D):
    """`keras.layers.Conv2D`, computed by memory-efficient convolution (arXiv 1706.06873).

    The arguments, weights and results are those of `Conv2D`. The input is lowered along its width
    only and multiplied by the kernel; the back end's own convolution is never called.

    Args:
        *args: The positional arguments of `keras.layers.Conv2D`.
        algorithm: `"auto"` orders and tiles the products for speed. `"solution_a"` and
            `"solution_b"` are the paper's two orderings, and `"paper"` picks between them by
            `threshold`. All but `"auto"` need a static height and width.
        threshold: The paper's T: `"paper"` uses Solution A up to this many output columns.
        max_workspace_bytes: Lower the input in tiles whose temporary tensors fit in this many
            bytes. Needs a static height and width. It holds in TensorFlow on a CPU, under XLA, and
            in a TFLite file that is converted from the Keras model and run without XNNPACK.
        **kwargs: The keyword arguments of `keras.layers.Conv2D`.

    Example:

    >>> layer = MECConv2D(16, 3, strides=2, padding="same", max_workspace_bytes=2**20)
    >>> tuple(layer(ops.ones((2, 64, 64, 3))).shape)
    (2, 32, 32, 16)
    """

    def __init__(
        self,
        *args: Any,
        algorithm: str = "auto",
        threshold: int = 100,
        max_workspace_bytes: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*checks.plain(args), **checks.plain(kwargs))
        if algorithm not in _ALGORITHMS:
            raise ValueError(
                f"`algorithm` must be one of {_ALGORITHMS}. Received: algorithm={algorithm!r}"
            )
        if not checks.is_integer(threshold) or threshold < 0:
            raise ValueError(
                f"`threshold` must be a non-negative integer. Received: threshold={threshold!r}"
            )
        limit = max_workspace_bytes
        if limit is not None and (not checks.is_integer(limit) or limit < 1):
            raise ValueError(
                "`max_workspace_bytes` must be a positive integer or None. "
                f"Received: max_workspace_bytes={limit!r}"
            )
        self.algorithm = algorithm
        self.threshold = int(threshold)
        self.max_workspace_bytes = None if limit is None else int(limit)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        super().build(input_shape)
        self.check_input_shape(input_shape)

    def check_input_shape(self, input_shape: tuple[int | None, ...]) -> None:
        """Raises if the built layer cannot take such inputs with its algorithm and limit."""
        sizes = input_shape[1:3] if self.data_format == "channels_last" else input_shape[2:]
        self._check_static(*sizes)
        if None not in sizes:
            self._describe(1, sizes[0], sizes[1], self.kernel.shape, self.compute_dtype)

    def call(self, inputs: Any) -> Any:
        if type(self).convolution_op is not MECConv2D.convolution_op:
            return super().call(inputs)  # A subclass has its own use for the kernel.
        # Adding the bias tile by tile saves a pass over the output, and under XLA a copy of it.
        outputs = self._convolve(inputs, self.kernel, self.bias)
        return outputs if self.activation is None else self.activation(outputs)

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        return self._convolve(inputs, kernel, None)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "algorithm": self.algorithm,
            "threshold": self.threshold,
            "max_workspace_bytes": self.max_workspace_bytes,
        }

    def _convolve(self, inputs: Any, kernel: Any, bias: Any) -> Any:
        # Reshaping reads a variable, which a custom gradient must not do for itself.
        kernel = ops.reshape(kernel, kernel.shape)
        bias = None if bias is None else ops.reshape(bias, bias.shape)
        inputs = ops.cast(inputs, kernel.dtype)
        if len(inputs.shape) != 4:
            raise ValueError(
                f"The input must be a batch of images, of rank 4. Received: shape={inputs.shape}"
            )
        if self.data_format == "channels_first":
            inputs = ops.transpose(inputs, (0, 2, 3, 1))
        batch, height, width, _ = ops.shape(inputs)
        self._check_static(height, width)
        conv = self._describe(batch, height, width, kernel.shape, kernel.dtype)
        if reason := _why_over_limit(conv):
            warnings.warn(
                f"Layer {self.name!r} may exceed max_workspace_bytes={self.max_workspace_bytes}: "
                f"{reason}.",
                stacklevel=2,
            )
        outputs = passes.convolve(inputs, kernel, bias, conv)
        if self.data_format == "channels_first":
            outputs = ops.transpose(outputs, (0, 3, 1, 2))
        return outputs

    def _check_static(self, *sizes: Size) -> None:
        if self.algorithm == "auto" and self.max_workspace_bytes is None:
            return
        known = tuple(size if isinstance(size, int) else None for size in sizes)
        if None in known:
            raise ValueError(
                'An unknown height or width needs `algorithm="auto"` and no `max_workspace_bytes`. '
                f"Received: (height, width)={known}, algorithm={self.algorithm!r}, "
                f"max_workspace_bytes={self.max_workspace_bytes}"
            )

    def _describe(
        self, batch: Size, height: Size, width: Size, kernel_shape: tuple[int, ...], dtype: Any
    ) -> Convolution:
        """The convolution of an input of this size; raises if the layer cannot compute it."""
        rows, columns = self._axis(0, height), self._axis(1, width)
        algorithm = self.algorithm
        if algorithm == "paper":
            algorithm = "solution_a" if columns.outputs <= self.threshold else "solution_b"
        conv = Convolution(
            batch=batch,
            height=rows,
            width=columns,
            channels=kernel_shape[2] * self.groups,
            filters=kernel_shape[3],
            groups=self.groups,
            itemsize=_ITEMSIZES[keras.backend.standardize_dtype(dtype)],
            algorithm=algorithm,
            max_workspace_bytes=self.max_workspace_bytes,
            runtime=current_runtime(),
        )
        if self.max_workspace_bytes is not None:
            needed = least_workspace_bytes(conv)
            if needed > self.max_workspace_bytes:
                raise ValueError(
                    f"`max_workspace_bytes` must cover the leanest tile: {needed} bytes for layer "
                    f"{self.name!r}. Received: max_workspace_bytes={self.max_workspace_bytes}"
                )
        return conv

    def _axis(self, index: int, size: Size) -> Axis:
        taps, stride, rate = self.kernel_size[index], self.strides[index], self.dilation_rate[index]
        span = (taps - 1) * rate + 1
        if self.padding == "valid":
            if isinstance(size, int) and size < span:
                raise ValueError(
                    f"With valid padding the input must be as large as the kernel's span, {span}. "
                    f"Received: {('height', 'width')[index]}={size}"
                )
            return Axis(size, (size - span) // stride + 1, 0, taps, stride, rate)
        outputs = (size + stride - 1) // stride
        zeros = at_least((outputs - 1) * stride + span - size, 0)
        return Axis(size, outputs, zeros // 2, taps, stride, rate)


def _why_over_limit(conv: Convolution) -> str | None:
    """Where the graph that is being traced cannot keep to the layer's limit."""
    if conv.max_workspace_bytes is None or conv.runtime in ("xla", "eager"):
        return None
    tile = choose_tile(conv)
    if not tile.looped:
        return None
    if conv.runtime == "tflite":
        count = blocks.count(tile, conv)
        if count > joining.MAX_UNROLLED:
            return (
                f"it has {count} tiles, and above {joining.MAX_UNROLLED} TFLite holds a second "
                "copy of the output. Raise the limit"
            )
        return (
            "TFLite's XNNPACK delegate, which is on by default, keeps buffers for every tile. "
            "Run the file without it, or use `Conv2D` with it"
        )
    if is_saving():
        return (
            "a SavedModel holds a second copy of the output if it is converted, compiled with XLA "
            "or run on a GPU. For TFLite, use `tf.lite.TFLiteConverter.from_keras_model`"
        )
    return None
