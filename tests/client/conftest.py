import pytest

from keras_janus.cloud.server import ServerProcess


@pytest.fixture(scope="package")
def server(tiny_bundle):
    with ServerProcess(tiny_bundle, "--engine", "litert") as running:
        yield running
