import pytest

import keras_janus as kj
from tests.teaching.conftest import album, embedding_model, tuned  # noqa: F401
from tests.teaching.test_create import loose, small_network


@pytest.fixture(scope="package")
def created(embedding_model, album, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("created")
    options = {"model": embedding_model, "small": small_network(), "threads": 1}
    more = loose(folder / "more")
    return kj.Bundle.create(folder / "own", album / "taught", unlabelled=more, **options)
