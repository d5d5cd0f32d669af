"""Token pruning, and a model whose positions follow it, in plain loops."""

import itertools
import math

import numpy as np


def prune_by_loops(tokens, sizes, keys, importance, special, merge, drop, method):
    alive = list(range(len(tokens)))
    for index in sorted(alive[special:], key=lambda i: importance[i])[:drop]:
        alive.remove(index)

    def cosine(i, j):
        return float(keys[i] @ keys[j] / np.linalg.norm(keys[i]) / np.linalg.norm(keys[j]))

    def nearest(i, among):
        return max(among, key=lambda j: cosine(i, j))

    patches = alive[special:]
    if not merge:
        order, partner = alive, {}
    elif method == "bipartite":
        even, odd = ([i for i in side if i >= special] for side in (alive[::2], alive[1::2]))
        chosen = sorted(even, key=lambda i: -cosine(i, nearest(i, odd)))[:merge]
        partner = {i: nearest(i, odd) for i in chosen}
        order = alive[:special] + [i for i in even if i not in chosen] + odd
    else:
        weight = np.sqrt(importance) * sizes

        def cost(i):
            heavier = [j for j in patches if weight[j] > weight[i]]
            return weight[i] * (1 - cosine(i, nearest(i, heavier))) if heavier else np.inf

        chosen = sorted(patches, key=cost)[:merge]
        order = [i for i in alive if i not in chosen]
        partner = {i: nearest(i, order[special:]) for i in chosen}
    groups = [[j, *(i for i in partner if partner[i] == j)] for j in order]
    means = [np.average(tokens[group], axis=0, weights=sizes[group]) for group in groups]
    return np.array(means), np.array([sizes[group].sum() for group in groups])


def dinov3_by_loops(tensors, image, schedule, stop=None, heads=4, patch=8):
    """A DINOv3 checkpoint's output under pruning, or its `(tokens, sizes, positions)` at `stop`."""

    def dense(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def rotated(vector, centre):
        half, result = len(vector) // 2, vector.copy()
        for i in range(half):
            axis, step = divmod(i, half // 2)
            turn = np.exp(2j * np.pi * centre[axis] / 100 ** (step / (half // 2)))
            pair = complex(vector[i], vector[i + half]) * turn
            result[i], result[i + half] = pair.real, pair.imag
        return result

    tokens = [*tensors["embeddings.cls_token"][0], *tensors["embeddings.register_tokens"][0]]
    special, (rows, columns) = len(tokens), (side // patch for side in image.shape[:2])
    centres = [(0, 0)] * special
    kernel, bias = (tensors[f"embeddings.patch_embeddings.{name}"] for name in ("weight", "bias"))
    for row, column in itertools.product(range(rows), range(columns)):
        pixels = image[row * patch :, column * patch :][:patch, :patch]
        tokens.append(np.einsum("dcyx,yxc->d", kernel, pixels) + bias)
        centres.append(((row + 0.5) / rows * 2 - 1, (column + 0.5) / columns * 2 - 1))
    tokens, centres, sizes = np.array(tokens, float), np.array(centres), np.ones(len(tokens))

    for block, (merge, drop) in enumerate(zip(schedule.merge, schedule.drop, strict=True)):
        if block == stop:
            return tokens, sizes, centres
        at, normed = f"layer.{block}.", norm(tokens, f"layer.{block}.norm1")
        query, key, value = (
            dense(normed, f"{at}attention.{role}_proj").reshape(len(tokens), heads, -1)
            for role in "qkv"
        )
        for x, i, head in itertools.product(
            (query, key), range(special, len(tokens)), range(heads)
        ):
            x[i, head] = rotated(x[i, head], centres[i])
        weights = np.exp(np.einsum("ihd,jhd->hij", query, key) / key.shape[2] ** 0.5) * sizes
        weights /= weights.sum(-1, keepdims=True)
        mixed = np.einsum("hij,jhd->ihd", weights, value).reshape(len(tokens), -1)
        tokens = (
            tokens + dense(mixed, f"{at}attention.o_proj") * tensors[f"{at}layer_scale1.lambda1"]
        )
        evidence = sizes, key.mean(1), weights[:, 0].mean(0), special, merge, drop, schedule.method
        centres = prune_by_loops(centres, *evidence)[0]
        tokens, sizes = prune_by_loops(tokens, *evidence)
        hidden = dense(norm(tokens, f"{at}norm2"), f"{at}mlp.up_proj")
        hidden *= (1 + np.vectorize(math.erf)(hidden / 2**0.5)) / 2
        tokens = tokens + dense(hidden, f"{at}mlp.down_proj") * tensors[f"{at}layer_scale2.lambda1"]
    return norm(tokens[0], "norm")
