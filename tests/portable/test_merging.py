"""The arithmetic that replaces sorting, against plain loops."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import keras_janus as kj
from keras_janus.core.schedule import METHODS, cap_counts
from keras_janus.export.graph import Function, argument
from keras_janus.export.litert_writer import serialize
from keras_janus.export.portable_graph import Tokens, drop_tokens, lowered, merge_tokens
from tests.model.oracle import prune_by_loops
from tests.portable.float16 import emulated

NAMES = ("tokens", "sizes", "keys", "importance")


def prune_in_a_file(arrays, special, merge, drop, method, half=False):
    arrays = {n: np.float32(x).reshape(1, len(x), -1) for n, x in zip(NAMES, arrays, strict=True)}
    inputs = {name: argument(*x.shape) for name, x in arrays.items()}
    tokens, *rest = (x.reshape(*x.shape[1:]) for x in inputs.values())
    state = Tokens({"tokens": tokens}, *rest)
    state = drop_tokens(state, drop, special) if drop else state
    carried, sizes = state.carried, state.sizes
    if merge:
        carried, sizes = merge_tokens(state, merge, special, method)
    outputs = {"moved": carried["tokens"], "totals": sizes.reshape(-1)}
    content = serialize({"prune": lowered(Function(inputs, outputs))}, None)
    got = Interpreter(
        model_content=emulated(content) if half else content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    ).get_signature_runner()(**arrays)
    return got["moved"], got["totals"]


def random_tokens(rng, count):
    sizes, importance = rng.integers(1, 5, count), rng.dirichlet(np.ones(count))
    return rng.normal(size=(count, 5)), sizes, rng.normal(size=(count, 4)), importance


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("count", "special", "merge", "drop"),
    [(3, 1, 1, 0), (2, 0, 1, 0), (17, 1, 8, 0), (20, 2, 3, 4), (12, 0, 9, 2), (11, 5, 0, 9)],
)
def test_tokens_move_as_in_the_loops(method, count, special, merge, drop):
    arrays = random_tokens(np.random.default_rng(count), count)
    plan = special, *cap_counts(count, special, merge, drop), method
    for got, wanted in zip(
        prune_in_a_file(arrays, *plan), prune_by_loops(*arrays, *plan), strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_exact_ties_are_broken_as_in_keras(method):
    tokens = np.random.default_rng(0).normal(size=(13, 5))
    arrays = tokens, np.ones(13), np.eye(4)[np.arange(13) % 3], np.full(13, 1 / 16)
    wanted, _ = kj.TokenPruning(4, 2, 1, method)(*(np.float32(x)[None] for x in arrays))
    np.testing.assert_allclose(prune_in_a_file(arrays, 1, 4, 2, method)[0], wanted[0], atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_float16_near_ties_lose_no_token(method):
    rng = np.random.default_rng(0)
    # Scores that differ by less than the smallest normal float16, and keys too large to square.
    keys, importance = 300 + rng.normal(0, 9, (197, 4)), rng.uniform(1e-4, 4e-4, 197)
    arrays = np.ones((197, 5)), np.ones(197), keys, importance
    tokens, sizes = prune_in_a_file(arrays, 1, 60, 30, method, half=True)
    assert sizes.sum() == 197 - 30
    np.testing.assert_allclose(tokens, 1, atol=2e-3)
