"""One plan of a ViT as one function of fixed shapes, in the forms that mobile GPUs and NPUs take.

`network` records it, from pixels to logits or to the cut, and `lowered` rewrites its operations.

Mobile accelerators lack sorting, indexing and booleans, so tokens are dropped and merged by
arithmetic alone. A token's rank is a sum of pairwise comparisons, and one product with a matrix of
zeros and ones moves all the tokens. The choices are those of `models/token_pruning.py`. Values with
an entry for each token are columns.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from keras_janus.export import graph, stages
from keras_janus.export.graph import Function, Shape, Value, binary, constant, in_order, matmul
from keras_janus.export.litert_writer import serialize
from keras_janus.media.preprocessing import Preprocessing
from keras_janus.models.parts import parts_of
from keras_janus.models.vit import ViT

RANK = 4
INPUT = "pixels"
LUMA = np.array([0.299, 0.587, 0.114])  # How Pillow turns RGB into grey.


def network(model: ViT, point: int) -> Function:
    """Its outputs are `logits` and a classifier's `features`, or those of `split`'s edge half."""
    parts, geometry, schedule = parts_of(model), model.geometry, model.schedule
    whole, special = point == geometry.edge_only, geometry.num_special
    pixels = graph.argument(1, *model.preprocessing.size, 3)
    carried = {"tokens": stages.embed(parts.embedding, _normalised(pixels, model.preprocessing))}
    if parts.embedding.rotary:
        carried["positions"] = constant(stages.first_positions(parts.embedding))
    ones = sizes = constant(np.ones((geometry.num_tokens, 1)))
    for block in range(min(point, geometry.num_layers)):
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
    outputs = stages.head(parts.head, carried["tokens"], sizes.reshape(-1))
    return Function({INPUT: pixels}, {name: x.reshape(1, -1) for name, x in outputs.items()})


def _normalised(pixels: Value, preprocessing: Preprocessing) -> Value:
    (height, width), channels = preprocessing.size, len(preprocessing.mean)
    if channels == 1:
        pixels = matmul(pixels, constant(LUMA[:, None]))
    # Whole lines broadcast far faster than three channels. Centring first suits float16.
    mean, std = np.tile(preprocessing.mean, width), np.tile(preprocessing.std, width)
    lines = (pixels.reshape(height, -1) - mean / preprocessing.scale) * (preprocessing.scale / std)
    return lines.reshape(1, height, width, channels)


def _cut(carried: dict[str, Value], sizes: Value) -> dict[str, Value]:
    # An output must be computed, even where no token has been removed yet.
    zeros = carried["tokens"].slice(0, 1, axis=1) * 0
    outputs = {"tokens": carried["tokens"], "sizes": (zeros + sizes).reshape(-1)}
    if "positions" in carried:
        outputs["positions"] = zeros + carried["positions"]
    return {name: x.reshape(1, *x.shape) for name, x in outputs.items()}


@dataclass(frozen=True)
class Tokens:
    """`carried` are the tensors that merge as size-weighted means, with a row for each token."""

    carried: dict[str, Value]
    sizes: Value
    keys: Value
    importance: Value


def drop_tokens(tokens: Tokens, count: int, special: int) -> Tokens:
    """Removes the `count` least important patches, and keeps the order of the rest."""
    ranks = _ranks(_spaced(tokens.importance.slice(special)))
    kept = _clip(ranks - (count - 1), 0, 1)
    nowhere = kept.shape[0]
    places = (_places(kept, np.arange(nowhere)) - nowhere) * kept + nowhere
    moves = _moves(places, special, count)
    carried = {name: matmul(moves, x) for name, x in tokens.carried.items()}
    rest = tokens.sizes, tokens.keys, tokens.importance
    return Tokens(carried, *(matmul(moves, x) for x in rest))


def merge_tokens(
    tokens: Tokens, count: int, special: int, method: str
) -> tuple[dict[str, Value], Value]:
    """Merges `count` patches into their partners. Returns what is carried, and the sizes."""
    unit = unit_rows(tokens.keys.slice(special))
    similarity = matmul(unit, unit, transposed=True)
    if method == "bipartite":
        places = _bipartite_places(similarity, count, special)
    else:
        weights = (tokens.importance.apply("sqrt") * tokens.sizes).slice(special)
        places = _weighted_places(similarity, weights, count)
    moves = _moves(places, special, count) * _row(tokens.sizes)
    # A GPU may round one score in two ways, and so leave a place empty. That must not give NaN.
    sizes = binary("maximum", moves.reduce("sum", 1), 1)
    shares = moves / sizes
    return {name: matmul(shares, x) for name, x in tokens.carried.items()}, sizes


def _bipartite_places(similarity: Value, count: int, special: int) -> Value:
    """Even tokens merge into odd ones. The even survivors come first, then all the odd."""
    index = np.arange(similarity.shape[0])
    odd = (index + special) % 2
    options = similarity - 4 * (1 - odd)
    costs = _distance(options) + 4 * odd[:, None]
    return _merged_places(options, _cheapest(costs, count), index + odd * len(index))


def _weighted_places(similarity: Value, weights: Value, count: int) -> Value:
    """The tokens with the least weight x distance to a heavier one merge."""
    order = _ranks(_spaced(weights) * -1)
    # 0 where the column's token is heavier than the row's, and otherwise -4.
    barred = _clip(_differences(order) - 1, -1, 0) * 4
    merged = _cheapest(_distance(similarity + barred) * weights, count)
    return _merged_places(similarity - _row(merged * 4), merged, np.arange(order.shape[0]))


def _distance(similarity: Value) -> Value:
    return (similarity.reduce("max", 1) * -1 + 1).apply("relu")


def _cheapest(costs: Value, count: int) -> Value:
    """1 for the `count` lowest costs, and 0 for the others."""
    return _clip(_ranks(_spaced(costs)) * -1 + count, 0, 1)


def _merged_places(options: Value, merged: Value, layout: np.ndarray) -> Value:
    """A survivor's own place, and a merged token's first best option's."""
    own, total = _places(merged * -1 + 1, layout), len(layout)
    best = negative(options - options.reduce("max", 1)) + 1
    # Counted back from the end, the first place is the greatest, and any is above 0.
    partner = (best * _row(own * -1 + total)).reduce("max", 1) * -1 + total
    return own + (partner - own) * merged


def _places(kept: Value, layout: np.ndarray) -> Value:
    """For each token, how many of those kept come before it in `layout`."""
    return matmul(_row(kept), constant(layout[:, None] < layout)).reshape(-1, 1)


def _moves(places: Value, special: int, removed: int) -> Value:
    """A row for each token that leaves, with a 1 for each that goes there."""
    if special:
        places = graph.concatenate([constant(np.arange(-special, 0)[:, None]), places])
    slots = np.arange(places.shape[0] - removed) - special
    misses = (repeated(places, len(slots)) - slots).apply("abs")
    return (misses * -1 + 1).apply("relu").transpose(1, 0)


def _ranks(scores: Value) -> Value:
    """For each score, how many are lower. Of two equals the earlier counts as lower."""
    index = np.arange(scores.shape[0])
    earlier = constant(np.sign(index[:, None] - index))
    # A token starts at its index, and moves by one for each pair that is out of order.
    swaps = negative(_differences(scores) * earlier) * earlier
    return swaps.reduce("sum", 1) + index[:, None]


def _spaced(scores: Value) -> Value:
    """Scores of at least 0, in the same order, of which no two differ by a subnormal float16.

    GPUs flush those to zero. Two such ties among three unequal scores would give a rank twice.
    """
    return scores * 32 + 1 / 16


def _differences(column: Value) -> Value:
    """`column[i] - column[j]` at `[i, j]`."""
    return repeated(column, column.shape[0]) - _row(column)


def negative(x: Value) -> Value:
    """-1 where `x` is below 0, and 0 elsewhere."""
    return _clip(x, -1, 0).apply("floor")


def _clip(x: Value, low: float, high: float) -> Value:
    return binary("minimum", binary("maximum", x, low), high)


def _row(column: Value) -> Value:
    return column.reshape(1, -1)


def lowered(function: Function) -> Function:
    """The same function, safe in float16, with a batch axis of 1 first on every value."""
    outputs = function.outputs
    for rule in (_safe_norm, _folded, _one_way_broadcast, _constant_product, _plain_product):
        outputs = _rewritten(outputs, rule)
    lifted = {x: x.reshape(*_padded(x.shape)) for x in function.inputs.values()}
    for value in in_order(outputs.values(), lifted):
        lifted[value] = _lifted(value, tuple(lifted[x] for x in value.inputs))
    return Function(function.inputs, {k: _reshaped(lifted[x], x.shape) for k, x in outputs.items()})


def unit_rows(x: Value) -> Value:
    """Each row at length 1."""
    return _over_root(x, "sum", 1e-12)


def l2_normalization(shape: Shape) -> Function:
    """What TFLite's operator of that name does. GPUs lack it."""
    x = graph.argument(*shape)
    return lowered(Function({"x": x}, {"unit": unit_rows(x)}))


def repeated(column: Value, times: int) -> Value:
    """A column, `times` over. GPUs broadcast only an operation's second operand."""
    return matmul(column, constant(np.ones((1, times))))


def _rewritten(outputs: dict[str, Value], rule: Callable[[Value], Value]) -> dict[str, Value]:
    new: dict[Value, Value] = {}
    for value in in_order(outputs.values()):
        inputs = tuple(new[x] for x in value.inputs)
        new[value] = rule(replace(value, inputs=inputs)) if inputs else value
    return {name: new[value] for name, value in outputs.items()}


def _safe_norm(value: Value) -> Value:
    if value.op != "layer_norm":
        return value
    (x,), given = value.inputs, value.attributes
    return _over_root(x - x.reduce("mean", -1), "mean", given["epsilon"]) * given["gamma"]


def _over_root(x: Value, reduction: str, epsilon: float) -> Value:
    """`x / sqrt(reduction(x * x) + epsilon)`, by rows.

    A trained ViT has activations in the thousands, and float16 holds no square above 256 x 256.
    So each row is first scaled to a peak of about 4, which cancels out.
    """
    root = math.sqrt(epsilon)
    gain = binary("div", [4], x.apply("abs").reduce("max", -1) + max(root, 2**-10))
    scaled, floor = x * gain, gain * root
    return scaled * ((scaled * scaled).reduce(reduction, -1) + floor * floor).apply("rsqrt")


def _folded(value: Value) -> Value:
    """GPUs refuse an operation on constants alone, so LiteRT computes it now."""
    if any(x.op != "constant" for x in value.inputs):
        return value
    interpreter = Interpreter(
        model_content=serialize({"fold": Function({}, {"value": value})}, None),
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    interpreter.invoke()
    return constant(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))


def _one_way_broadcast(value: Value) -> Value:
    if value.op not in ("add", "sub", "mul", "div"):
        return value
    left, right = value.inputs
    if left.shape[-1] == value.shape[-1]:
        return value
    return replace(value, inputs=(repeated(left, value.shape[-1]), right))


def _constant_product(value: Value) -> Value:
    """A product with a constant matrix is a dense layer, which every accelerator has."""
    if value.op != "matmul" or value.inputs[1].op != "constant":
        return value
    x, right = value.inputs
    matrix = right.attributes["values"].reshape(right.shape[-2:])
    kernel = matrix.T if value.attributes["transposed"] else matrix
    given = {"kernel": kernel, "bias": np.zeros(kernel.shape[1], np.float32), "exact": True}
    return Value("dense", value.shape, (x,), given)


def _plain_product(value: Value) -> Value:
    """LiteRT's GPU code aborts on an operator that reads one tensor twice."""
    if value.op == "mul" and value.inputs[0] is value.inputs[1]:
        return value.inputs[0].apply("square")
    if value.op != "matmul" or not value.attributes["transposed"]:
        return value
    left, right = value.inputs
    axes = range(len(right.shape))
    if right.op == "transpose":
        (right,), axes = right.inputs, right.attributes["axes"]
    return matmul(left, right.transpose(*axes[:-2], axes[-1], axes[-2]))


def _lifted(value: Value, inputs: tuple[Value, ...]) -> Value:
    """GPUs read any tensor's first axis as the batch, and a matrix would make each token one."""
    shape, given, added = _padded(value.shape), dict(value.attributes), RANK - len(value.shape)
    if value.op == "constant":
        return value if len(value.shape) < 2 else constant(given["values"].reshape(shape))
    if value.op == "reshape":
        return _reshaped(inputs[0], shape)
    if value.op == "transpose" and shape[0] > 1:
        # The embedding's swap of the middle axes, as two swaps under a batch of 1.
        assert given["axes"] == (0, 2, 1, 3)
        a, c, b, d = shape
        x = _reshaped(inputs[0], (1, a * b, c, d)).transpose(0, 2, 1, 3)
        return x.reshape(1, c, a, b * d).transpose(0, 2, 1, 3).reshape(*shape)
    if "axis" in given:
        given["axis"] += added
    if "axes" in given:
        leading = range(added if value.op == "transpose" else 0)
        given["axes"] = (*leading, *(axis + added for axis in given["axes"]))
    return Value(value.op, shape, inputs, given)


def _padded(shape: Shape) -> Shape:
    return (1,) * (RANK - len(shape)) + shape


def _reshaped(value: Value, shape: Shape) -> Value:
    return (value.inputs[0] if value.op == "reshape" else value).reshape(*shape)
