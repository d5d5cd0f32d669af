"""Tokens, TLS, and mistakes in the flags. Nothing here listens beyond loopback."""

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.cloud.settings import Fleet, Settings, required_token
from keras_janus.demo.stand_ins import ServerProcess
from tests.server.support import Caller, certificate, from_cloud, message

TOKEN = "only-for-this-test"


@pytest.fixture(scope="module")
def guarded(tiny_bundle):
    with ServerProcess(tiny_bundle, "--engine", "litert", KERAS_JANUS_TOKEN=TOKEN) as server:
        yield server.url


@pytest.mark.parametrize("given", ["", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é"])
def test_a_wrong_token_is_refused_everywhere_but_health(guarded, good, assert_right, given):
    caller, wrong = Caller(guarded), {"Authorization": given} if given else {}
    replies = [
        caller.get(r, wrong) for r in ("/v2", "/v2/models/vit", "/janus/v1/info", "/metrics")
    ]
    replies += [caller.post(good[0], good[1] | wrong), caller.post(b"", wrong, "/janus/v1/probe")]
    assert {(r.status, r.headers["WWW-Authenticate"]) for r in replies} == {(401, "Bearer")}
    for route in ("/v2/health/live", "/v2/health/ready", "/v2/models/vit/ready"):
        assert caller.get(route, wrong).status == 200
    assert_right(caller.post(good[0], good[1] | {"Authorization": f"bearer {TOKEN}"}))


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.0.1", "::1", "localhost"])
def test_loopback_needs_no_token(host):
    assert required_token(host, no_auth=False) is None


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_other_addresses_need_a_token_or_the_opt_out(host, monkeypatch):
    monkeypatch.setenv("KERAS_JANUS_TOKEN", " ")
    with pytest.raises(ValueError, match="KERAS_JANUS_TOKEN"):
        required_token(host, no_auth=False)
    assert required_token(host, no_auth=True) is None
    monkeypatch.setenv("KERAS_JANUS_TOKEN", f"{TOKEN}\n")
    assert required_token(host, no_auth=False) == required_token(host, no_auth=True) == TOKEN


def test_a_token_that_no_client_could_send_is_refused(monkeypatch):
    monkeypatch.setenv("KERAS_JANUS_TOKEN", "clé")
    with pytest.raises(ValueError, match="ASCII"):
        required_token("127.0.0.1", no_auth=False)


@pytest.mark.parametrize("flags", [[], ["--replicas", "2"]])
def test_the_command_checks_the_address_first(cli, tmp_path, flags):
    # With no bundle there, even a broken check could not open the port.
    done = cli("serve", tmp_path, "--host", "0.0.0.0", *flags, status=1)
    assert "KERAS_JANUS_TOKEN" in done.stderr


def test_a_taken_port_is_named(cli, tiny_bundle, url):
    port = url.rpartition(":")[2]
    assert f"127.0.0.1:{port}" in cli("serve", tiny_bundle, "--port", port, status=1).stderr


@pytest.mark.parametrize(
    ("kind", "given", "cause"),
    [
        (Settings, {"name": "a/b"}, "'a/b'"),
        (Settings, {"engine": "onnx"}, "'onnx'"),
        (Settings, {"max_queue": "8"}, "max_queue='8'"),
        (Settings, {"no_auth": "false"}, "'false'"),
        (Settings, {"tls_key": "key.pem"}, "--tls-cert"),
        (Settings, {"tls_cert": "missing.pem"}, "missing.pem"),
        (Fleet, {"replicas": 3, "max_replicas": 2}, "max_replicas=2"),
    ],
)
def test_bad_settings_are_named(kind, given, cause):
    with pytest.raises(ValueError, match=cause):
        kind(**given)


def test_tls(tiny_bundle, tmp_path, photo, photo_logits):
    chain, key = certificate(tmp_path)
    flags = "--engine", "litert", "--tls-cert", str(chain), "--tls-key", str(key)
    with ServerProcess(tiny_bundle, *flags, KERAS_JANUS_TOKEN=TOKEN) as server:
        assert server.url.startswith("https://")
        with pytest.raises(ConnectionError):
            Caller(server.url).post(*message(b"in the clear"))
        with pytest.raises(ValueError, match="not trusted"):
            kj.Client(tiny_bundle, server.url, token=TOKEN)
        options = {"token": TOKEN, "ca_file": chain, "point": 2, "codec": "float32"}
        with kj.Client(tiny_bundle, server.url, **options) as client:
            result = from_cloud(client, photo)
    np.testing.assert_allclose([result.logits], photo_logits, atol=1e-4)


def test_a_key_with_a_passphrase_is_refused_without_a_prompt(tmp_path):
    chain, key = certificate(tmp_path, passphrase="secret")
    with pytest.raises(ValueError, match="passphrase"):
        Settings(tls_cert=chain, tls_key=key)
