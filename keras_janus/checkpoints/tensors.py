"""Turning a checkpoint's tensors, laid out for PyTorch, into a ViT's weights."""

from collections.abc import Sequence

import numpy as np

from keras_janus.checkpoints.positions import resize_positions, sinusoid
from keras_janus.checkpoints.reading import BlockNames, PoolNames, Positions, Reading
from keras_janus.checkpoints.source import Checkpoint
from keras_janus.core.config import ViTConfig


class Weights:
    """Gathers `arrays`, under names such as `attention_1/qkv/kernel`, for tokens of `width`."""

    def __init__(self, checkpoint: Checkpoint, width: int, unbiased: tuple[str, ...] = ()) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._take, self._width, self._unbiased = checkpoint.take, width, unbiased

    def norm(self, name: str, path: str) -> None:
        self.arrays[f"{name}/gamma"] = self._take(f"{path}.weight", self._width)
        self.arrays[f"{name}/beta"] = self._take(f"{path}.bias", self._width)

    def dense(
        self,
        name: str,
        paths: Sequence[str],
        shape: tuple[int, int],
        biases: Sequence[str | None] = (),
    ) -> None:
        """One layer with a kernel of `shape`, whose outputs are those of `paths` side by side."""
        inputs, outputs = shape
        kernels = [self._take(f"{p}.weight", outputs // len(paths), inputs) for p in paths]
        biases = biases or [None if p.endswith(self._unbiased) else f"{p}.bias" for p in paths]
        self.arrays[f"{name}/kernel"] = np.concatenate(kernels).T
        self.arrays[f"{name}/bias"] = np.concatenate(
            [self.bias(bias, outputs // len(biases)) for bias in biases]
        )

    def bias(self, name: str | None, size: int) -> np.ndarray:
        return self._take(name, size) if name else np.zeros(size, np.float32)

    def blocks(self, names: BlockNames, mlp_dims: Sequence[int], gated: bool = False) -> None:
        width = self._width
        for index, inner in enumerate(mlp_dims):
            path = f"{names.path.format(index)}."
            attention, mlp = f"attention_{index + 1}", f"mlp_{index + 1}"
            self.norm(f"{attention}/norm", path + names.attention_norm)
            biases = [name and path + name for name in names.qkv_biases]
            self.dense(
                f"{attention}/qkv", [path + n for n in names.qkv], (width, 3 * width), biases
            )
            self.dense(f"{attention}/projection", [path + names.attention_output], (width, width))
            self.norm(f"{mlp}/norm", path + names.mlp_norm)
            expansion = width, 2 * inner if gated else inner
            self.dense(f"{mlp}/expansion", [path + n for n in names.mlp_input], expansion)
            self.dense(f"{mlp}/projection", [path + names.mlp_output], (inner, width))
            for layer, name in zip((attention, mlp), names.scales, strict=False):
                self.arrays[f"{layer}/scale"] = self._take(path + name, width)

    def pool(self, names: PoolNames, heads: int, inner: int) -> None:
        width, path = self._width, f"{names.path}."
        rows = [3 * width] if len(names.qkv) == 1 else [width, 2 * width]
        fused = list(zip(names.qkv, rows, strict=True))
        kernel = np.concatenate([self._take(f"{path}{n}weight", r, width) for n, r in fused])
        bias = np.concatenate([self._take(f"{path}{n}bias", r) for n, r in fused])
        query = kernel[:width] @ self._take(path + names.probe, width) + bias[:width]
        # Each head's score is linear in the token. The keys' bias adds the same to all of them.
        products = (query[:, None] * kernel[width:-width]).reshape(heads, -1, width)
        self.arrays |= {
            "head/pool/scores/kernel": products.sum(axis=1).T * (width // heads) ** -0.5,
            "head/pool/scores/bias": np.zeros(heads, np.float32),
            "head/pool/value/kernel": kernel[-width:].T,
            "head/pool/value/bias": bias[-width:],
        }
        self.dense("head/pool/projection", [path + names.output], (width, width))
        self.norm("head/pool/mlp/norm", path + names.norm)
        self.dense("head/pool/mlp/expansion", [f"{path}mlp.fc1"], (width, inner))
        self.dense("head/pool/mlp/projection", [f"{path}mlp.fc2"], (inner, width))


def read_weights(checkpoint: Checkpoint, reading: Reading) -> dict[str, np.ndarray]:
    """Every weight of the model, but for a classifier that the reading does not name."""
    config, width = reading.config, reading.config.hidden_dim
    weights = Weights(checkpoint, width, reading.unbiased)
    arrays, shape, path = weights.arrays, config.image_shape, reading.projection

    patch = (config.tubelet_size, config.patch_size, config.patch_size)[4 - len(shape) :]
    kernel = checkpoint.take(f"{path}.weight", width, shape[-1], *patch)
    arrays["embedding/projection/kernel"] = np.moveaxis(kernel, (0, 1), (-1, -2)).reshape(-1, width)
    bias = None if path.endswith(reading.unbiased) else f"{path}.bias"
    arrays["embedding/projection/bias"] = weights.bias(bias, width)
    if tokens := [checkpoint.take(n, rows, width) for n, rows in reading.special_tokens.items()]:
        arrays["embedding/special_tokens"] = np.concatenate(tokens)
    if reading.positions:
        arrays["embedding/positions"] = _positions(checkpoint, reading.positions, config)
    if reading.embedding_norm:
        weights.norm("embedding/norm", reading.embedding_norm)

    weights.blocks(reading.blocks, config.geometry.mlp_dims, config.gated_mlp)

    if reading.final_norm:
        weights.norm("head/norm", reading.final_norm)
    if reading.pool and config.pooling_mlp_dim:
        weights.pool(reading.pool, config.num_heads, config.pooling_mlp_dim)
    if reading.pre_logits and isinstance(config.pre_logits_dim, int):
        weights.dense("head/pre_logits", [reading.pre_logits], (width, config.pre_logits_dim))
    if (paths := reading.classifiers) and (units := config.num_classes):
        # The mean of several classifiers is one layer over their tokens, side by side.
        inputs = 2 * width if config.pooling == "token_and_mean" else width
        kernels = [checkpoint.take(f"{path}.weight", units, inputs).T for path in paths]
        biases = [checkpoint.take(f"{path}.bias", units) for path in paths]
        arrays["head/classifier/kernel"] = np.concatenate(kernels) / len(paths)
        arrays["head/classifier/bias"] = np.mean(biases, axis=0)
    return arrays


def _positions(checkpoint: Checkpoint, positions: Positions, config: ViTConfig) -> np.ndarray:
    old, width, special = positions.grid, config.hidden_dim, config.num_learned_tokens
    if positions.name is None:
        steps = config.image_shape[0] // config.tubelet_size
        tables = np.split(sinusoid(steps * old[0] * old[1], width), steps)
        return np.concatenate([resize_positions(table, 0, old, config.grid) for table in tables])
    table = checkpoint.take(positions.name, positions.special + old[0] * old[1], width)
    table = np.insert(table, np.full(special - positions.special, positions.special), 0, axis=0)
    return resize_positions(table, special, old, config.grid, positions.antialias)
