"""A ViT's shape, as far as planning needs it, and what crosses a split point."""

from dataclasses import dataclass, field
from numbers import Integral

import numpy as np


@dataclass(frozen=True)
class Geometry:
    """A ViT's depth, widths and token layout.

    `num_tokens` includes the `num_special` leading ones that are never pruned. `pools_patches`
    says whether the head reads the patch tokens; if it does not, the engines compute only the
    special tokens in the last block. With `rotary`, each token carries its place in the image.
    """

    num_layers: int
    num_tokens: int
    num_special: int
    hidden_dim: int
    mlp_dim: int | tuple[int, ...]
    pools_patches: bool
    gated_mlp: bool = False
    rotary: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.mlp_dim, list):  # As JSON gives it.
            object.__setattr__(self, "mlp_dim", tuple(self.mlp_dim))

    @property
    def mlp_dims(self) -> tuple[int, ...]:
        """Each block's MLP width."""
        widths = self.mlp_dim
        return widths if isinstance(widths, tuple) else (widths,) * self.num_layers

    @property
    def edge_only(self) -> int:
        """The split point that leaves nothing to the cloud."""
        return self.num_layers + 1

    def special_only(self, block: int) -> bool:
        """Whether the runtimes compute only the special tokens in this block, counted from 1."""
        return block == self.num_layers and not self.pools_patches

    def check_point(self, point: int) -> int:
        """Returns `point` as an int, or raises if the model cannot be split there."""
        whole = isinstance(point, Integral) and not isinstance(point, bool)
        if not whole or not 0 <= point <= self.edge_only:
            raise ValueError(
                f"`point` must be an integer from 0 (cloud only) to {self.edge_only} (edge only). "
                f"Received: point={point!r}"
            )
        return int(point)

    def candidate_points(self, coarseness: int = 3) -> list[int]:
        """The points a scheduler considers: dense near the input, sparser with depth."""
        points, point = [0], 1
        while point <= self.num_layers:
            points.append(point)
            point += -(-len(points) // coarseness)
        return [*points, self.edge_only]


@dataclass(frozen=True)
class Activations:
    """What crosses split point `point` for one frame, with no batch axis.

    `values` is the normalised image at point 0, the logits at the last point, and otherwise the
    tokens, each standing for `sizes` patches. With rotary positions, `positions` has each token's
    (row, column), from -1 to 1. Beside the logits are the `features` that the classifier read,
    unless the network's file is older than they are.
    """

    point: int
    values: np.ndarray
    sizes: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    positions: np.ndarray | None = None
    features: np.ndarray | None = None
