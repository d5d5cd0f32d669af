"""What MECConv2D allocates, as XLA plans it and as TensorFlow's graph shows it."""

import math

import keras
import pytest

import keras_janus as kj
from tests.mec.oracle import needs_tensorflow

LIMIT = 512 << 10


def planned_scratch_bytes(layer, shape, *, backward):
    """The size of the compiled function's temporary buffer, from the compiler."""
    import jax

    def forward(images, weights):
        return layer.stateless_call(weights, [], images)[0]

    def gradients(images, weights, upstream):
        return jax.vjp(forward, images, weights)[1](upstream)

    layer.build(shape)
    arguments = [jax.ShapeDtypeStruct(shape, "float32"), [w.value for w in layer.weights]]
    if backward:
        arguments.append(jax.ShapeDtypeStruct(layer.compute_output_shape(shape), "float32"))
    compiled = jax.jit(gradients if backward else forward).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


needs_jax = pytest.mark.skipif(
    keras.backend.backend() != "jax", reason="only JAX reports XLA's buffer plan"
)


@needs_jax
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "shape", [(2, 64, 64, 16), (3, 1024, 1024, 16), (1, 211, 499, 16), (1, 8, 50_000, 3)], ids=str
)
def test_the_limit_holds_whatever_the_size(shape, backward):
    layer = kj.MECConv2D(16, 3, padding="same", max_workspace_bytes=LIMIT)
    assert planned_scratch_bytes(layer, shape, backward=backward) <= LIMIT


@needs_jax
@pytest.mark.parametrize("backward", [False, True])
def test_the_default_needs_far_less_than_im2col(backward):
    shape = (16, 64, 64, 32)
    im2col_bytes = math.prod(shape) * 9 * 4
    layer = kj.MECConv2D(32, 3, padding="same")
    assert planned_scratch_bytes(layer, shape, backward=backward) < im2col_bytes / 4


@needs_tensorflow
@pytest.mark.parametrize("algorithm", ["auto", "solution_a", "solution_b"])
def test_the_backward_pass_keeps_nothing_but_the_input_and_weights(algorithm):
    import tensorflow as tf

    layer = kj.MECConv2D(8, 3, padding="same", algorithm=algorithm)
    shape = (2, 8, 8, 8)
    layer.build(shape)

    @tf.function(input_signature=[tf.TensorSpec(shape), tf.TensorSpec(shape)], autograph=False)
    def step(images, upstream):
        with tf.GradientTape() as tape:
            tape.watch(images)
            outputs = layer(images)
        forward.update(tf.compat.v1.get_default_graph().get_operations())
        return tape.gradient(outputs, [images, *layer.weights], upstream)

    forward = set()
    operations = step.get_concrete_function().graph.get_operations()
    assert not any("Conv" in operation.type for operation in operations)
    kept = {
        tuple(tensor.shape)
        for operation in set(operations) - forward
        for tensor in operation.inputs
        if tensor.op in forward and tensor.shape.rank
    }
    assert kept == {shape, (3, 3, 8, 8)}
