"""One plan of a ViT as one function of fixed shapes, from pixels to scores or to the cut."""

import numpy as np

from keras_janus.core.plan import Cut
from keras_janus.export import graph, stages
from keras_janus.export.graph import Function, Value
from keras_janus.export.portable.merging import Tokens, drop_tokens, merge_tokens
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.vit.model import ViT, parts_of

INPUT = "pixels"
LUMA = np.array([0.299, 0.587, 0.114])  # How Pillow turns RGB into grey.


def network(model: ViT, plan: Cut) -> Function:
    """Its outputs are `scores`, or `embedding`, or what `split`'s edge half gives."""
    parts, geometry, schedule = parts_of(model), model.geometry, plan.schedule
    whole, special = plan.point == geometry.edge_only, geometry.num_special
    pixels = graph.argument(1, *model.preprocessing.size, 3)
    carried = {"tokens": stages.embed(parts.embedding, _normalised(pixels, model.preprocessing))}
    if parts.embedding.rotary:
        carried["positions"] = graph.constant(stages.first_positions(parts.embedding))
    ones = sizes = graph.constant(np.ones((geometry.num_tokens, 1)))
    for block in range(min(plan.point, geometry.num_layers)):
        last = whole and geometry.special_only(block + 1)
        found = stages.attend(
            parts.attentions[block],
            sizes=None if sizes is ones else sizes.reshape(-1),
            queries=special if last else None,
            **carried,
        )
        carried["tokens"] = found["tokens"]
        merge, drop = schedule.merge[block], schedule.drop[block]
        if (merge or drop) and not last:
            state = Tokens(carried, sizes, found["keys"], found["importance"].reshape(-1, 1))
            if drop:
                state = drop_tokens(state, drop, special)
                carried, sizes = state.carried, state.sizes
            if merge:
                carried, sizes = merge_tokens(state, merge, special, schedule.method)
        carried["tokens"] = stages.mlp(parts.mlps[block], carried["tokens"])
    if not whole:
        return Function({INPUT: pixels}, _cut(carried, sizes))
    logits = stages.head(parts.head, carried["tokens"], sizes.reshape(-1))["logits"].reshape(1, -1)
    if model.output_kind == "embedding":
        return Function({INPUT: pixels}, {"embedding": logits})
    return Function({INPUT: pixels}, {"scores": logits.apply(model.output_kind)})


def _normalised(pixels: Value, recipe: Preprocessing) -> Value:
    (height, width), channels = recipe.size, len(recipe.mean)
    if channels == 1:
        pixels = graph.matmul(pixels, graph.constant(LUMA[:, None]))
    # Whole lines broadcast far faster than three channels. Centring first suits float16.
    mean, std = np.tile(recipe.mean, width), np.tile(recipe.std, width)
    lines = (pixels.reshape(height, -1) - mean / recipe.scale) * (recipe.scale / std)
    return lines.reshape(1, height, width, channels)


def _cut(carried: dict[str, Value], sizes: Value) -> dict[str, Value]:
    # An output must be computed, even where no token has been removed yet.
    zeros = carried["tokens"].slice(0, 1, axis=1) * 0
    outputs = {"tokens": carried["tokens"], "sizes": (zeros + sizes).reshape(-1)}
    if "positions" in carried:
        outputs["positions"] = zeros + carried["positions"]
    return {name: x.reshape(1, *x.shape) for name, x in outputs.items()}
