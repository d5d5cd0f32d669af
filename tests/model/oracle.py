"""Token pruning in plain loops, straight from its description."""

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
