"""A `Conv2D` that computes with MEC's compact lowering."""

from typing import Any

import keras
from keras import ops


@keras.saving.register_keras_serializable(package="keras_janus")
class MECConv2D(keras.layers.Conv2D):
    """`keras.layers.Conv2D`, computed from an input lowered along its width only."""

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        if self.data_format == "channels_first":
            inputs = ops.transpose(inputs, (0, 2, 3, 1))
        batch, *sizes, _ = ops.shape(inputs)
        counts, pads = [], []
        for size, taps, stride, rate in zip(
            sizes, self.kernel_size, self.strides, self.dilation_rate, strict=True
        ):
            span = (taps - 1) * rate + 1
            count = (size - (1 if self.padding == "same" else span)) // stride + 1
            total = (count - 1) * stride + span - size
            total = max(total, 0) if isinstance(total, int) else ops.maximum(total, 0)
            counts.append(count)
            pads.append((total // 2, total - total // 2))
        rows = ops.transpose(ops.pad(inputs, [(0, 0), *pads, (0, 0)]), (1, 0, 2, 3))
        height, width, depth, filters = kernel.shape
        columns = ops.arange(counts[1])[:, None] * self.strides[1]
        columns = ops.reshape(columns + ops.arange(width) * self.dilation_rate[1], (-1,))
        results = []
        for part, weights in zip(
            ops.split(rows, self.groups, 3), ops.split(kernel, self.groups, 3), strict=True
        ):
            lowered = ops.take(part, columns, axis=2)
            products = []
            for tap in range(height):
                first = tap * self.dilation_rate[0]
                last = first + (counts[0] - 1) * self.strides[0]
                window = lowered[first : last + 1 : self.strides[0]]
                products.append(
                    ops.matmul(
                        ops.reshape(window, (-1, width * depth)),
                        ops.reshape(weights[tap], (width * depth, -1)),
                    )
                )
            results.append(sum(products[1:], products[0]))
        outputs = ops.reshape(ops.concatenate(results, 1), (counts[0], batch, counts[1], filters))
        first_channels = self.data_format == "channels_first"
        return ops.transpose(outputs, (1, 3, 0, 2) if first_channels else (1, 0, 2, 3))
