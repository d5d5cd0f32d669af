"""Events reach a real broker and a real web server, whatever those go through."""

import json
import subprocess
import threading
from contextlib import closing

import pytest

from keras_janus.edge import delivery as module
from keras_janus.edge.delivery import PASSWORD_VARIABLE, TOKEN_VARIABLE, Broker, Outbox, Webhook
from tests.events.support import Mosquitto, free_port, subscribed, texts, webhook
from tests.server.support import certificate
from tests.streams.support import eventually
from tests.updates.support import site


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(module, "FIRST_WAIT_SECONDS", 0.01)
    for name in (PASSWORD_VARIABLE, TOKEN_VARIABLE):
        monkeypatch.delenv(name, raising=False)


def put(outbox, numbers):
    for number in numbers:
        outbox.put({"id": number, "kind": "start"})


def test_a_webhook_gets_each_event_in_order_through_its_failures(monkeypatch, caplog):
    monkeypatch.setenv(TOKEN_VARIABLE, "hunter2")
    statuses = iter([200, 503, 302, 401, 204, 422, 200])
    with webhook(lambda _: next(statuses)) as (url, requests):
        put(outbox := Outbox(Webhook(f"{url}/hooks/hunter2?key=hunter2")), range(4))
        outbox.close()
    assert [record["id"] for *_, record in requests] == [0, 1, 1, 1, 1, 2, 3]
    headers = requests[1][1]
    assert (headers["Authorization"], headers["Idempotency-Key"]) == ("Bearer hunter2", "1-start")
    assert outbox.lost == 1
    assert ("answers 503" in caplog.text, "answers 422" in caplog.text) == (True, True)
    assert "hunter2" not in caplog.text


def test_a_stuck_receiver_holds_nobody_up_and_an_overflow_drops_the_oldest(monkeypatch, caplog):
    monkeypatch.setattr(module, "MAX_WAITING", 4)
    free = threading.Event()
    with webhook(lambda _: free.wait(30) and 200) as (url, requests):
        put(outbox := Outbox(Webhook(url)), range(10))
        assert (outbox.waiting, outbox.lost, requests) == (4, 6, [])
        free.set()
        outbox.close()
    assert [record["id"] for *_, record in requests] == [0, 7, 8, 9]
    assert caplog.text.count("oldest are dropped") == 1
    assert caplog.messages[-1].endswith(": 6")


@pytest.mark.parametrize("scheme", ["http", "mqtt"])
def test_closing_gives_up_on_a_dead_receiver_and_counts(scheme, monkeypatch, caplog):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 0.05)
    url = f"{scheme}://127.0.0.1:{free_port()}"
    with closing(outbox := Outbox(Webhook(url) if scheme == "http" else Broker(url, "till"))):
        put(outbox, range(3))
        eventually(lambda: "refused" in caplog.text)
    assert caplog.messages[-1] == f"Events that never reached {url}: 3"


def test_an_interrupted_wait_still_counts_what_is_lost(caplog):
    def wait(timeout=None):
        if timeout == module.PATIENCE_SECONDS:
            raise KeyboardInterrupt
        return threading.Condition.wait(outbox._changed, timeout)

    put(outbox := Outbox(Webhook(url := f"http://127.0.0.1:{free_port()}")), range(3))
    outbox._changed.wait = wait
    with pytest.raises(KeyboardInterrupt):
        outbox.close()
    assert f"Events that never reached {url}: 3" in caplog.messages


def test_a_webhook_that_drips_its_reply_has_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 0.5)
    with (
        site(tmp_path, lambda request: request.drip(b"HTTP/1.0 200 OK\r\nServer: ")) as server,
        pytest.raises(OSError, match="bytes a second"),
    ):
        Webhook(server.url).send({"id": 1, "kind": "start"})


def test_a_broker_is_restarted_in_mid_stream(tmp_path, caplog):
    def numbers():
        return list(dict.fromkeys(json.loads(x)["id"] for x in texts(messages, "shop/7/events")))

    with Mosquitto(tmp_path) as broker, subscribed(broker.port) as messages:
        with closing(outbox := Outbox(Broker(f"{broker.url}/shop/7/", "till"))):
            put(outbox, range(500))
            eventually(numbers)
            broker.stop()
            put(outbox, range(500, 510))
            eventually(lambda: "Cannot deliver" in caplog.text)
            assert outbox.waiting >= 10
            broker.start()
        eventually(lambda: 509 in numbers() and messages[-1][1] == "offline")
    assert numbers() == list(range(510))
    assert {qos for *_, qos in messages} == {1}
    states = texts(messages, "shop/7/availability")
    assert (states[0], states[-2:], outbox.lost) == ("online", ["online", "offline"], 0)


def test_a_former_process_cannot_leave_a_running_one_offline(tmp_path):
    def states():
        return texts(messages, "keras-janus/a%2Fb%23/availability")

    with Mosquitto(tmp_path) as broker, subscribed(broker.port) as messages:
        former = Outbox(Broker(broker.url, "a/b#"))
        with closing(Outbox(Broker(broker.url, "a/b#"))):
            eventually(lambda: len(states()) == 2)
            former.close()
            assert former.receiver._client.socket() is None  # Or an exit would set off its will.
            eventually(lambda: states()[2:] == ["offline", "online"])


@pytest.mark.parametrize(
    ("password", "trusted", "words"),
    [("hunter2", True, ""), ("hunter3", True, "Not authorized"), ("hunter2", False, "certificate")],
)
def test_a_broker_with_a_password_and_tls(tmp_path, monkeypatch, caplog, password, trusted, words):
    (chain, key), users = certificate(tmp_path), tmp_path / "users"
    broker = Mosquitto(tmp_path, f"password_file {users}", f"certfile {chain}", f"keyfile {key}")
    subprocess.run(["mosquitto_passwd", "-c", "-b", users, "a@shop", "hunter2"], check=True)
    monkeypatch.setenv(PASSWORD_VARIABLE, password)
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 0.05)
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(chain))
    url = f"mqtts://a%40shop@127.0.0.1:{broker.port}"
    with broker, closing(outbox := Outbox(Broker(url, "till"))):
        put(outbox, [0])
        eventually(lambda: caplog.messages or not outbox.waiting)
    assert outbox.lost == bool(words)
    assert words in caplog.text
    assert "hunter" not in caplog.text


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("mqtt://a:hunter2@127.0.0.1", PASSWORD_VARIABLE),
        ("mqtt://a:hunter2/x@127.0.0.1", "no password"),
        ("mqtt://a:12/hunter2@127.0.0.1", "topic"),
        ("mqtt://127.0.0.1/a/+", "topic"),
        ("mqtt://127.0.0.1/a/#", "topic"),
        ("mqtt://127.0.0.1:99999", "URL"),
        ("mqtt://", "host"),
        ("http://a:hunter2@127.0.0.1", TOKEN_VARIABLE),
        ("http://hunter2@127.0.0.1", TOKEN_VARIABLE),
        ("http://127.0.0.1/hunter2 x", "%XX"),
        ("ftp://127.0.0.1/hunter2", "https://"),
    ],
)
def test_a_bad_url_is_refused_unopened_and_without_its_secret(url, words):
    with pytest.raises(ValueError, match=words) as caught:
        Broker(url, "till") if url.startswith("mqtt") else Webhook(url)
    assert "hunter2" not in str(caught.value)


def test_a_token_cannot_add_a_header(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "hunter2\nX: y")
    with pytest.raises(ValueError, match=r"one line of ASCII$"):
        Webhook("http://127.0.0.1")
