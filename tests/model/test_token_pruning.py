import keras
import numpy as np
import pytest

import keras_janus as kj
from keras_janus.core.schedule import METHODS, cap_counts
from keras_janus.runtime.reduction import Evidence, apply_moves, choose_moves
from tests.model.oracle import prune_by_loops

to_numpy = keras.ops.convert_to_numpy


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(12))
def test_layer_and_numpy_twin_match_plain_loops(seed, method):
    rng = np.random.default_rng(seed)
    special, count = seed % 3, int(rng.integers(5, 24))
    wanted = int(rng.integers(1, 12)), int(rng.integers(0, 4))
    tokens, keys = (rng.normal(size=(2, count, width)).astype("f") for width in (6, 4))
    sizes = rng.integers(1, 5, (2, count)).astype("f")
    importance = rng.uniform(0.01, 1, (2, count)).astype("f")
    merge, drop = cap_counts(count, special, *wanted)

    layer = kj.TokenPruning(*wanted, num_special=special, method=method)
    from_layer = [to_numpy(x) for x in layer(tokens, sizes, keys, importance)]
    for i in range(2):
        counts = special, merge, drop, method
        expected = prune_by_loops(tokens[i], sizes[i], keys[i], importance[i], *counts)
        moves = choose_moves(Evidence(keys[i], importance[i], sizes[i]), *counts)
        for got in ([x[i] for x in from_layer], apply_moves(tokens[i], sizes[i], moves)):
            np.testing.assert_allclose(got[0], expected[0], atol=1e-5)
            np.testing.assert_array_equal(got[1], expected[1])


@pytest.mark.parametrize("method", METHODS)
def test_identical_tokens_lose_no_patch(method):
    ones = np.ones((1, 11, 4), "f")
    tokens, sizes = kj.TokenPruning(5, method=method)(ones, ones[..., 0], ones, ones[..., 0])
    assert to_numpy(sizes).sum() == 11
    assert to_numpy(sizes).min() >= 1
    np.testing.assert_allclose(to_numpy(tokens), np.ones((1, 6, 4)), atol=1e-6)


def test_dropping_needs_importance():
    with pytest.raises(ValueError, match="importance"):
        kj.TokenPruning(drop=1)(np.ones((1, 5, 2), "f"), np.ones((1, 5), "f"))


@pytest.mark.parametrize(
    ("alpha", "counts"), [(0.3, [9, 8, 6, 5, 4, 3, 2, 2, 1, 1, 1, 1]), (0, [0] * 12)]
)
def test_from_alpha_removes_the_papers_counts(alpha, counts):
    layers = [kj.TokenPruning.from_alpha(alpha, block, num_blocks=12) for block in range(1, 13)]
    assert [layer.merge for layer in layers] == counts
    tokens, _ = layers[0](np.ones((1, 197, 2), "f"), np.ones((1, 197), "f"))
    assert tokens.shape[1] == 197 - counts[0]
    assert kj.TokenPruning.from_alpha(alpha, 1, 12, num_special=2).num_special == 2


@pytest.mark.parametrize(
    "wrong", [{"block": 0}, {"block": 13}, {"block": 1.0}, {"num_blocks": 0}, {"alpha": -1}]
)
def test_from_alpha_names_the_bad_argument(wrong):
    with pytest.raises(ValueError, match=f"Received: {next(iter(wrong))}="):
        kj.TokenPruning.from_alpha(**{"alpha": 0.3, "block": 1, "num_blocks": 12} | wrong)
