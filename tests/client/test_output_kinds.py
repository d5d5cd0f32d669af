import json

import numpy as np
import pytest

import keras_janus as kj
from tests.conftest import DATA
from tests.server.support import altered_bundle


@pytest.mark.parametrize("name", ["vit-multilabel", "vit-one-logit"])
def test_sigmoid_scores_are_the_pipelines(name, tmp_path):
    folder = DATA / "checkpoints" / name
    expected = np.load(folder / "expected.npz")
    with kj.Client(kj.export_bundle(kj.ViT.from_preset(folder), tmp_path, None)) as client:
        for image, scores in zip(expected["images"], expected["scores"], strict=True):
            top = sorted(client.classify(image).top(99), key=lambda entry: entry["index"])
            np.testing.assert_allclose([entry["probability"] for entry in top], scores, atol=1e-4)


def test_an_embedding_has_a_vector_and_no_label(cli, tiny_model, tiny_bundle, photo, tmp_path):
    vectors = altered_bundle(tiny_bundle, tmp_path / "vectors", output_kind="embedding")
    row = json.loads(cli("classify", vectors, photo, "--json").stdout)
    assert (row["label"], row["index"], row["top"]) == (None, None, [])
    expected = tiny_model(tiny_model.preprocess(photo))[0]
    np.testing.assert_allclose(row["embedding"], expected, atol=1e-4)
    assert kj.Client(tiny_bundle).classify(photo).embedding is None
