"""What pruning must get right in the families that are not plain ViTs."""

import keras
import numpy as np
import pytest
from safetensors.numpy import load_file

import keras_janus as kj
from keras_janus.core.schedule import METHODS
from keras_janus.models.parts import parts_of
from tests.checkpoints.inputs import TINY, noise
from tests.model.oracle import dinov3_by_loops

to_numpy = keras.ops.convert_to_numpy
TENSORS = load_file(TINY / "dinov3" / "model.safetensors")


@pytest.fixture(scope="module")
def dinov3():
    return kj.ViT.from_preset(TINY / "dinov3", image_shape=(32, 48, 3))


def test_the_loops_are_transformers_dinov3():
    oracle = np.load(TINY / "dinov3" / "expected.npz")
    got = dinov3_by_loops(TENSORS, oracle["pixels"][0], kj.Schedule([0] * 4))
    np.testing.assert_allclose(got, oracle["logits"][0], atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_rotary_positions_follow_their_tokens_across_the_cut(dinov3, method, tmp_path):
    schedule, images = kj.Schedule([7, 4, 2, 0], [0, 2, 1, 0], method), noise(dinov3.image_shape)
    edge, cloud = kj.split(dinov3, 2, schedule=schedule)
    edge.save(tmp_path / "edge.keras")
    cut = keras.saving.load_model(tmp_path / "edge.keras")(images)
    outputs = to_numpy(cloud(cut))
    for i, image in enumerate(images):
        expected = dinov3_by_loops(TENSORS, image, schedule, stop=2)
        for name, values in zip(("tokens", "sizes", "positions"), expected, strict=True):
            np.testing.assert_allclose(to_numpy(cut[name])[i], values, atol=2e-5)
        np.testing.assert_allclose(outputs[i], dinov3_by_loops(TENSORS, image, schedule), atol=2e-5)


def test_half_precision_leaves_positions_exact():
    model = kj.ViT((12, 28, 3), 4, 2, 1, 4, rotary_base=100, dtype="mixed_bfloat16")
    edge, _ = kj.split(model, 1, schedule=kj.Schedule([5, 0]))
    cut = edge(noise(model.image_shape))
    positions, sizes = to_numpy(cut["positions"]), to_numpy(cut["sizes"])
    # The centres of a whole grid add up to 0, however they are grouped.
    np.testing.assert_allclose((positions * sizes[..., None]).sum(axis=1), 0, atol=1e-5)


def test_attention_pooling_counts_a_merged_token_as_its_members():
    head = parts_of(kj.ViT.from_preset(TINY / "siglip")).head
    tokens = noise((3, 32))
    apart = head(tokens[:, [0, 1, 1, 1, 2]], np.ones((2, 5), "f"))
    merged = head(tokens, np.array([[1, 3, 1]] * 2, "f"))
    np.testing.assert_allclose(to_numpy(merged), to_numpy(apart), atol=1e-5)


def test_a_first_patch_that_the_head_reads_is_never_pruned():
    model = kj.ViT.from_preset(TINY / "videomae-first-token")
    clips, harsh = noise(model.image_shape), kj.Schedule([99, 0, 0, 0], [20, 0, 0, 0])
    whole, pruned = (kj.split(model, 1, schedule=s)[0](clips)["tokens"] for s in (None, harsh))
    assert pruned.shape[1] == 7
    np.testing.assert_allclose(to_numpy(pruned)[:, 0], to_numpy(whole)[:, 0], atol=1e-5)
