"""Training a ViT through low-rank additions to its kernels.

The kernels stay frozen, so a step skips their gradients, which are a third of its work, and the
optimizer holds a few megabytes. Keras's own LoRA forms the summed kernel, and saves neither.
"""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_janus.core.schedule import token_counts
from keras_janus.vit.embedding import PatchEmbedding
from keras_janus.vit.encoder import FeedForward, SelfAttention
from keras_janus.vit.model import ViT
from keras_janus.vit.parts import Parts, named_weights, parts_of
from keras_janus.vit.shapes import Tensor

RANK = 16
_USUAL_SPREAD = 0.08  # ViT-B's kernels have it. Smaller ones get smaller steps.
_BYTES_A_CHANNEL = 170  # What a step keeps for each channel of each token in each block.


class AdaptedDense(keras.layers.Layer):
    """`x @ (kernel + down @ up) + bias`. The frozen kernel's product may be in bfloat16."""

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units

    def build(self, input_shape: tuple[Any, ...]) -> None:
        shape, noise = (input_shape[-1], self.units), input_shape[-1] ** -0.5
        self.kernel = self.add_weight(
            shape, "zeros", product_dtype(), trainable=False, autocast=False, name="kernel"
        )
        self.bias = self.add_weight((self.units,), "zeros", name="bias")
        start = keras.initializers.RandomUniform(-noise, noise, seed=self.units)
        self.down = self.add_weight((shape[0], RANK), start, name="down")
        self.up = self.add_weight((RANK, self.units), "zeros", name="up")

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.cast(ops.reshape(inputs, (-1, inputs.shape[-1])), self.kernel.dtype)
        down, up = (ops.cast(weight, x.dtype) for weight in (self.down, self.up))
        frozen, added = ops.matmul(x, self.kernel), ops.matmul(ops.matmul(x, down), up)
        outputs = ops.cast(frozen, "float32") + ops.cast(added, "float32") + self.bias
        return ops.reshape(outputs, (-1, inputs.shape[1], self.units))


class _AdaptedBranch:
    def _dense(self, name: str, inputs: int, outputs: int) -> AdaptedDense:
        layer = AdaptedDense(outputs, dtype="float32", name=name)
        layer.build((None, None, inputs))
        return layer


class _Attention(_AdaptedBranch, SelfAttention):
    pass


class _FeedForward(_AdaptedBranch, FeedForward):
    pass


class _Embedding(PatchEmbedding):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.projection = AdaptedDense(self.hidden_dim, dtype="float32", name="projection")


class Adapted:
    """Trainable twins of `models`, which share their blocks and their head.

    The twins share likewise. Adapters, biases, norms, positions and a classifier are trained. With
    `features`, the twins give what the classifier reads, and it stays as it is.
    """

    def __init__(self, models: Sequence[ViT], *, features: bool = False) -> None:
        first = parts_of(models[0])
        shared = Parts(
            first.embedding,
            [_twin(_Attention, layer) for layer in first.attentions],
            [_twin(_FeedForward, layer) for layer in first.mlps],
            _twin(type(first.head), first.head, **({"num_classes": None} if features else {})),
        )
        self.models: list[keras.Model] = []
        self._twins: dict[keras.layers.Layer, keras.layers.Layer] = {}
        for model in models:
            own = parts_of(model)
            embedding = self._twins.get(own.embedding) or _twin(_Embedding, own.embedding)
            parts = replace(shared, embedding=embedding)
            images = keras.Input(model.image_shape, dtype="float32")
            end = parts.connect({"images": images}, model.schedule, 0, model.geometry.edge_only)
            self.models.append(keras.Model(images, end["logits"]))
            self._twins |= dict(zip(own.layers, parts.layers, strict=True))
        for original, twin in self._twins.items():
            sources = named_weights([original])
            for name, weight in named_weights([twin]).items():
                if name in sources:
                    weight.assign(ops.cast(sources[name], weight.dtype))
                if name.endswith(("/kernel", "/scale")) and "/classifier/" not in name:
                    weight.trainable = False
        counts = (token_counts(model.schedule, model.geometry)[:-1] for model in models)
        self.image_bytes = _BYTES_A_CHANNEL * max(map(sum, counts)) * models[0].hidden_dim
        kernels = [ops.std(mlp.expansion.kernel) for mlp in first.mlps]
        self.pace = min(float(np.median(kernels)) / _USUAL_SPREAD, 1)
        self.variables = [w for twin in self._twins.values() for w in twin.trainable_weights]

    def fold(self) -> None:
        """Writes what was learned into the models' own weights. Call it once."""
        for original, twin in self._twins.items():
            learned = named_weights([twin])
            for name, weight in named_weights([original]).items():
                layer = name.removesuffix("kernel")
                if f"{layer}up" in learned:
                    weight.assign_add(ops.matmul(learned[f"{layer}down"], learned[f"{layer}up"]))
                elif name in learned:
                    weight.assign(learned[name])


def _twin(kind: Any, layer: keras.layers.Layer, **changes: Any) -> Any:
    return kind.from_config(layer.get_config() | {"trainable": True, "dtype": "float32"} | changes)


@functools.cache
def product_dtype() -> str:
    """bfloat16 where the processor multiplies it clearly faster, and otherwise float32."""

    def seconds(dtype: str) -> float:
        layers = [keras.layers.Dense(768, dtype=dtype) for _ in range(2)]
        model = keras.Sequential([keras.Input((768,)), *layers])
        model.compile()
        times = []
        for _ in range(5):
            start = time.process_time()
            model.predict_on_batch(np.ones((1024, 768), np.float32))
            times.append(time.process_time() - start)
        return min(times)

    return "bfloat16" if seconds("bfloat16") < 0.85 * seconds("float32") else "float32"
