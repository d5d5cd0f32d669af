"""Tokens, TLS, and mistakes in the flags. Nothing here listens beyond loopback."""

import numpy as np
import pytest

import keras_janus as kj
from keras_janus.cloud.server import ServerProcess, serve
from keras_janus.cloud.settings import Settings, required_token
from tests.server.support import INFER, LENGTH, Caller, certificate, from_cloud, message

TOKEN = "only-for-this-test"
PAGE = "http://localhost:8080"


@pytest.fixture(scope="module")
def guarded(tiny_bundle):
    flags = "--engine", "litert", "--cors-origin", PAGE, "--cors-origin", "HTTPS://App.example:443/"
    with ServerProcess(tiny_bundle, *flags, KERAS_JANUS_TOKEN=TOKEN) as server:
        yield server.url


@pytest.mark.parametrize("given", ["", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é"])
def test_a_wrong_token_is_refused_everywhere_but_health(guarded, good, assert_right, given):
    caller, wrong = Caller(guarded), {"Authorization": given} if given else {}
    routes = "/v2", "/v2/models/vit", "/v2/models/vit/config", "/janus/v1/info", "/metrics"
    replies = [caller.get(route, wrong) for route in routes]
    replies += [caller.post(good[0], good[1] | wrong), caller.post(b"", wrong, "/janus/v1/probe")]
    assert {(r.status, r.headers["WWW-Authenticate"]) for r in replies} == {(401, "Bearer")}
    # Devices know a server of the first release by this text, and so must know this one.
    assert {r.json["error"] for r in replies} == {"The bearer token is missing or wrong"}
    for route in ("/v2/health/live", "/v2/health/ready", "/v2/models/vit/ready"):
        assert caller.get(route, wrong).status == 200
    assert_right(caller.post(good[0], good[1] | {"Authorization": f"bearer {TOKEN}"}))


def preflight(url, origin):
    asked = {"Origin": origin, "Access-Control-Request-Method": "POST"}
    asked["Access-Control-Request-Headers"] = f"authorization,content-type,{LENGTH.lower()}"
    caller = Caller(url)
    caller.request("OPTIONS", INFER, headers=asked)
    return caller.reply()


@pytest.mark.parametrize("origin", [PAGE, "https://app.example"])
def test_a_listed_page_may_call_and_read_our_headers(guarded, good, origin):
    asked = preflight(guarded, origin)
    assert (asked.status, asked.headers["Access-Control-Allow-Origin"]) == (200, origin)
    for token, status in ((TOKEN, 200), ("wrong", 401)):
        sent = good[1] | {"Origin": origin, "Authorization": f"Bearer {token}"}
        reply = Caller(guarded).post(good[0], sent)
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, origin)
        assert {LENGTH, "Keras-Janus"} <= {
            *reply.headers["Access-Control-Expose-Headers"].split(", ")
        }


def test_other_pages_may_not_and_by_default_none_may(guarded, url):
    for server, origin in ((guarded, "http://localhost:8081"), (url, PAGE)):
        for reply in (preflight(server, origin), Caller(server).get("/v2", {"Origin": origin})):
            assert "Access-Control-Allow-Origin" not in reply.headers
            assert "Keras-Janus" in reply.headers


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


@pytest.mark.parametrize("name", ["threads", "workers"])
def test_more_threads_than_the_machine_can_use_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match=f"cores. Received: {name}=99999"):
        serve([tmp_path], Settings(**{name: 99_999}))


def test_a_taken_port_is_named(cli, tiny_bundle, url):
    port = url.rpartition(":")[2]
    assert f"127.0.0.1:{port}" in cli("serve", tiny_bundle, "--port", port, status=1).stderr


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"name": "a/b"}, "'a/b'"),
        ({"engine": "tvm"}, "'tvm'"),
        ({"max_queue": "8"}, "max_queue='8'"),
        ({"no_auth": "false"}, "'false'"),
        ({"threads": 10**20}, f"threads={10**20}"),
        ({"cors_origin": "localhost:8080"}, "'localhost:8080'"),
        ({"cors_origin": ["https://a.example/page.html"]}, "no path"),
        ({"replica_gpus": float("nan")}, "replica_gpus=nan"),
        ({"tls_key": "key.pem"}, "--tls-cert"),
        ({"tls_cert": "missing.pem"}, "missing.pem"),
        ({"replicas": 3, "max_replicas": 2}, "max_replicas=2"),
    ],
)
def test_bad_settings_are_named(given, cause):
    with pytest.raises(ValueError, match=cause):
        Settings(**given)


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
