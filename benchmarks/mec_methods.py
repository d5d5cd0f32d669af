"""The twelve layers of the MEC paper, and the convolutions that `mec.py` compares on them."""

import keras
import tensorflow as tf

import keras_janus as kj

tf.get_logger().setLevel("ERROR")  # Tracing many functions is the point here, not a mistake.

# Input side, channels, kernel side, filters, stride.
LAYERS = {
    "cv1": (227, 3, 11, 96, 4),
    "cv2": (231, 3, 11, 96, 4),
    "cv3": (227, 3, 7, 64, 2),
    "cv4": (224, 64, 7, 64, 2),
    "cv5": (24, 96, 5, 256, 1),
    "cv6": (12, 256, 3, 512, 1),
    "cv7": (224, 3, 3, 64, 1),
    "cv8": (112, 64, 3, 128, 1),
    "cv9": (56, 64, 3, 64, 1),
    "cv10": (28, 128, 3, 128, 1),
    "cv11": (14, 256, 3, 256, 1),
    "cv12": (7, 512, 3, 512, 1),
}


class Im2col(keras.layers.Conv2D):
    """im2col + GEMM by one gather of whole pixels, which is faster than `extract_patches`."""

    def call(self, inputs):
        batch, side, _, channels = inputs.shape
        taps, stride = self.kernel_size[0], self.strides[0]
        outputs = (side - taps) // stride + 1
        reads = tf.range(outputs)[:, None] * stride + tf.range(taps)
        pixels = tf.reshape(reads[:, None, :, None] * side + reads[None, :, None, :], [-1])

        # A direct col2im: the stock gradient makes several more full copies.
        @tf.custom_gradient
        def lowered(images):
            def col2im(upstream):
                targets = tf.reshape(tf.range(batch)[:, None] * side**2 + pixels, [-1])
                upstream = tf.reshape(upstream, (-1, channels))
                sums = tf.math.unsorted_segment_sum(upstream, targets, batch * side**2)
                return tf.reshape(sums, images.shape)

            windows = tf.gather(tf.reshape(images, (batch, -1, channels)), pixels, axis=1)
            return tf.reshape(windows, (-1, taps**2 * channels)), col2im

        product = lowered(inputs) @ tf.reshape(self.kernel, (-1, self.filters))
        product = tf.nn.bias_add(product, self.bias)  # Before the reshape, so that it is fused.
        return tf.reshape(product, (batch, outputs, outputs, self.filters))


class Product(keras.layers.Conv2D):
    """Only the matrix product, of windows copied beforehand: no lowering can take less time."""

    def prepare(self, inputs):
        taps, stride = (1, *self.kernel_size, 1), (1, *self.strides, 1)
        self.windows = tf.Variable(tf.image.extract_patches(inputs, taps, stride, [1] * 4, "VALID"))

    def call(self, inputs):
        windows = tf.reshape(self.windows, (-1, self.windows.shape[-1]))
        product = tf.nn.bias_add(windows @ tf.reshape(self.kernel, (-1, self.filters)), self.bias)
        return tf.reshape(product, (*self.windows.shape[:3], self.filters))


METHODS = {
    "native": keras.layers.Conv2D,
    "im2col": Im2col,
    "product": Product,  # Forward only.
    "mec": kj.MECConv2D,
    "any_batch": kj.MECConv2D,  # Traced for an unknown batch size.
    "limited": lambda *args: kj.MECConv2D(*args, max_workspace_bytes=4 << 20),
    "paper": lambda *args: kj.MECConv2D(*args, algorithm="paper"),
}


def prepare(layer_name, batch, methods, *, backward, xla):
    """One ready-to-call function a method, each run once and checked against the first's result.

    The backward pass includes the forward pass, and gives the gradients of input, kernel and bias.
    """
    side, channels, taps, filters, stride = LAYERS[layer_name]
    outputs = (side - taps) // stride + 1
    tf.random.set_seed(0)
    arguments = [tf.random.normal((batch, side, side, channels))]
    if backward:
        arguments.append(tf.random.normal((batch, outputs, outputs, filters)))
    weights = [tf.random.normal((taps, taps, channels, filters)), tf.random.normal((filters,))]

    functions, expected = {}, None
    for method in methods:
        layer = METHODS[method](filters, taps, stride)
        layer.build(arguments[0].shape)
        layer.set_weights(weights)
        if method == "product":
            layer.prepare(arguments[0])
        traced = None if method == "any_batch" else batch
        signature = [tf.TensorSpec((traced, *argument.shape[1:])) for argument in arguments]
        graph = tf.function(_step(layer), signature, autograph=False, jit_compile=xla)
        functions[method] = lambda graph=graph: graph(*arguments)
        results = functions[method]()
        expected = expected or results
        for ours, theirs in zip(results, expected, strict=True):
            error = tf.reduce_max(abs(ours - theirs)) / tf.reduce_max(abs(theirs))
            if not error < 1e-3:
                raise RuntimeError(f"{method} is off by {error:.1e} on {layer_name}.")
    return functions


def _step(layer):
    def step(images, upstream=None):
        if upstream is None:
            return [layer(images)]
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = layer(images)
        return [outputs, *tape.gradient(outputs, [images, *layer.trainable_weights], upstream)]

    return step
