import pytest

from keras_janus.edge import delivery, mqtt


@pytest.fixture(autouse=True)
def _private_queues(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_JANUS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(delivery, "FIRST_WAIT_SECONDS", 0.01)
    for name in (mqtt.PASSWORD_VARIABLE, delivery.TOKEN_VARIABLE):
        monkeypatch.delenv(name, raising=False)
