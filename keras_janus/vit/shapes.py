"""What the layers share: reshaping that stays simple in an exported graph, and configs."""

from typing import Any

from keras import ops

# A tensor of whichever back end Keras runs on.
Tensor = Any


def reshape_tokens(x: Tensor, *features: int) -> Tensor:
    """Reshapes all but the batch and token axes of `x` to `features`.

    Writing a lone unknown axis as -1 keeps shape arithmetic out of the graph; XNNPACK cannot run
    that arithmetic, and would hand the stage back to LiteRT's slow kernels around it.
    """
    leading = [-1 if length is None else length for length in x.shape[:2]]
    if leading == [-1, -1]:
        leading = list(ops.shape(x)[:2])
    return ops.reshape(x, (*leading, *features))
