"""Events reach a real broker and a real web server, whatever those go through."""

import json
import re
import shutil
import socket
import subprocess
import threading
from contextlib import closing, contextmanager, suppress

import pytest

from keras_janus.edge import delivery as module
from keras_janus.edge.delivery import TOKEN_VARIABLE, Outbox, Webhook
from keras_janus.edge.mqtt import PASSWORD_VARIABLE, Broker
from tests.events.support import Mosquitto, free_port, retained, subscribed, texts, webhook
from tests.server.support import certificate
from tests.streams.support import eventually
from tests.updates.support import site


def event(number, kind="start", region=None, label="kiwi"):
    return {"id": str(number), "kind": kind, "region": region, "label": label}


def put(outbox, numbers):
    for number in numbers:
        outbox.put(event(number))


def ids(requests):
    return [int(record["id"]) for *_, record in requests]


@pytest.fixture
def impatient(monkeypatch):
    """Closes an outbox without its usual wait."""

    def close(outbox):
        with monkeypatch.context() as patch:
            patch.setattr(module, "PATIENCE_SECONDS", 0.01)
            outbox.close()

    return close


def test_a_webhook_gets_each_event_in_order_through_its_failures(monkeypatch, caplog):
    monkeypatch.setenv(TOKEN_VARIABLE, "hunter2")
    statuses = iter([200, 503, 302, 401, 409, 204, 422, 200])
    with webhook(lambda _: next(statuses)) as (url, requests):
        put(outbox := Outbox(Webhook(f"{url}/hooks/hunter2?key=hunter2")), range(4))
        outbox.close()
    assert ids(requests) == [0, 1, 1, 1, 1, 1, 2, 3]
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
    assert ids(requests) == [0, 7, 8, 9]
    assert caplog.text.count("oldest are dropped") == 1
    assert caplog.messages[-1].endswith(": 6")


@pytest.mark.parametrize("scheme", ["http", "mqtt"])
def test_closing_keeps_what_waits_for_a_dead_receiver(scheme, monkeypatch, caplog):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 0.05)
    url = f"{scheme}://127.0.0.1:{free_port()}"
    with closing(outbox := Outbox(Webhook(url) if scheme == "http" else Broker(url, "till"))):
        put(outbox, range(3))
        eventually(lambda: "refused" in caplog.text)
    assert caplog.messages[-1] == f"Events kept for {url} until the next start: 3"
    assert (outbox.waiting, outbox.lost) == (3, 0)


def test_an_interrupted_wait_still_counts_what_is_left(caplog):
    def wait(timeout=None):
        if timeout == module.PATIENCE_SECONDS:
            raise KeyboardInterrupt
        return threading.Condition.wait(outbox._changed, timeout)

    put(outbox := Outbox(Webhook(url := f"http://127.0.0.1:{free_port()}")), range(3))
    outbox._changed.wait = wait
    with pytest.raises(KeyboardInterrupt):
        outbox.close()
    assert f"Events kept for {url} until the next start: 3" in caplog.messages


def test_a_webhook_that_drips_its_reply_has_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "PATIENCE_SECONDS", 0.5)
    with (
        site(tmp_path, lambda request: request.drip(b"HTTP/1.0 200 OK\r\nServer: ")) as server,
        pytest.raises(OSError, match="bytes a second"),
    ):
        Webhook(server.url).send({"id": 1, "kind": "start"})


def test_a_webhook_that_calls_each_try_a_conflict_holds_up_no_other_event(monkeypatch):
    monkeypatch.setattr(module, "_MOST_CONFLICTS", 3)
    with webhook(lambda record: 409 if record["id"] == "0" else 200) as (url, requests):
        put(outbox := Outbox(Webhook(url)), range(2))
        outbox.close()
    assert (ids(requests), outbox.lost) == ([0, 0, 0, 1], 1)


def test_a_webhook_is_left_alone_for_as_long_as_it_asks(tmp_path, impatient):
    waits = []
    with site(tmp_path, lambda request: request.reply(status=429, Retry_After="120")) as server:
        outbox = Outbox(Webhook(server.url))
        wait = outbox._changed.wait
        outbox._changed.wait = lambda timeout=None: waits.append(timeout) or wait(timeout)
        put(outbox, [0])
        eventually(lambda: 120 in waits)
        impatient(outbox)
    assert len(server.asked) == 1


def test_a_webhook_trusts_the_ca_file_beside_the_systems(tmp_path, monkeypatch):
    pairs = []
    for name in ("ours", "public"):
        (tmp_path / name).mkdir()
        pairs.append(certificate(tmp_path / name))
    with site(tmp_path, lambda request: request.reply(), pairs[0]) as server:
        with pytest.raises(OSError, match="not trusted"):
            Webhook(server.url, pairs[1][0]).send(event(0))
        Webhook(server.url, pairs[0][0]).send(event(0))
        monkeypatch.setenv("SSL_CERT_FILE", str(pairs[0][0]))
        assert Webhook(server.url, pairs[1][0])._http._tls.cert_store_stats()["x509"] >= 2
    assert len(server.asked) == 1


def test_the_next_start_sends_what_waited_and_ends_what_was_open(impatient):
    status = [200]
    with webhook(lambda _: status[0]) as (url, requests):
        put(outbox := Outbox(Webhook(f"{url}/?key=old")), [0, 1])
        eventually(lambda: not outbox.waiting)
        status[0] = 503
        outbox.put(event(0, "end"))
        outbox.put(event(2))
        other_camera = Outbox(Webhook(f"{url}/"))
        assert other_camera.waiting == 0
        for each in (outbox, other_camera):
            impatient(each)
        status[0] = 200
        for _ in range(2):
            Outbox(Webhook(f"{url}/?key=new")).close()
    taken = [record for code, _, record in requests if code == 200]
    assert [x["kind"][0] + x["id"] for x in taken] == ["s0", "s1", "e0", "s2", "e1", "e2"]
    assert [x["reason"] for x in taken[-2:]] == ["stopped"] * 2


def test_the_queue_on_disk_is_bounded(monkeypatch, impatient):
    monkeypatch.setattr(module, "MAX_WAITING", 4)
    outbox = Outbox(Webhook(url := f"http://127.0.0.1:{free_port()}"))
    for number in range(10):
        outbox.put(event(number, "end"))
    impatient(outbox)
    impatient(outbox := Outbox(Webhook(url)))
    assert [x["id"] for x in outbox._queue] == list("0789")


@pytest.mark.parametrize("trouble", ["no folder", "damaged"])
def test_events_go_on_without_a_usable_disk(tmp_path, caplog, trouble):
    with webhook() as (url, requests):
        Outbox(Webhook(url)).close()
        (path,) = (folder := tmp_path / "cache" / "events").glob("*.sqlite")
        if trouble == "no folder":
            shutil.rmtree(path := folder)
        path.write_bytes(b"no database" * 100)
        for number in range(2):
            put(outbox := Outbox(Webhook(url)), [number])
            outbox.close()
    assert ids(requests) == [0, 1]
    assert caplog.text.count("Cannot keep events on disk") == (1 if trouble == "damaged" else 2)


@pytest.mark.parametrize(("allowed", "denied"), [("availability", "events"), ("events", "state")])
def test_a_denied_topic_is_named_and_loses_nothing(tmp_path, caplog, impatient, allowed, denied):
    (rules := tmp_path / "acl").write_text(f"topic a/availability\ntopic a/{allowed}\n")
    with Mosquitto(tmp_path, "allow_anonymous true", f"acl_file {rules}") as broker:
        put(outbox := Outbox(Broker(f"{broker.url}/a", "till")), [0])
        eventually(lambda: f"denies the topic a/{denied}: Not authorized" in caplog.text)
        eventually(lambda: outbox.waiting == (denied == "events"))
        impatient(outbox)
        broker.stop()
        rules.write_text("topic #\n")
        with subscribed(broker.start().port) as messages:
            Outbox(Broker(f"{broker.url}/a", "till")).close()
            eventually(
                lambda: (
                    messages[-1:] == [("a/availability", "offline", 1)]
                    and texts(messages, "a/events")
                )
            )
    kinds = [json.loads(x)["kind"] for x in texts(messages, "a/events")]
    assert kinds == ["start"] * (denied == "events") + ["end"]


@contextmanager
def older_broker(answer_to_5):
    """It speaks only MQTT 3.1.1. Gives its URL, and the body of each packet by its kind."""
    packets = {"connect": [], "publish": []}

    def serve(connection, stream):
        while first := stream.read(1):
            size, shift, byte = 0, 0, 128
            while byte > 127:
                byte = stream.read(1)[0]
                size, shift = size | (byte & 127) << shift, shift + 7
            body = stream.read(size)
            if first[0] >> 4 == 1:
                packets["connect"].append(body)
                connection.sendall(answer := answer_to_5 if body[6] == 5 else b"\x20\x02\0\0")
                if not answer.endswith(b"\0"):
                    return
            elif first[0] >> 4 == 3:
                end = 2 + int.from_bytes(body[:2])
                packets["publish"].append((body[2:end].decode(), body[end + 2 :].decode()))
                connection.sendall(b"\x40\x02" + body[end : end + 2])

    def accept():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection, connection.makefile("rb") as stream:
                    serve(connection, stream)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"mqtt://127.0.0.1:{listener.getsockname()[1]}", packets


@pytest.mark.parametrize("answer", [b"\x20\x02\0\x01", b"\x20\x02\0\0", b""])
def test_a_broker_that_refuses_mqtt_5_overlooks_it_or_hangs_up(answer, caplog):
    with older_broker(answer) as (url, packets):
        for _ in range(2):
            with closing(outbox := Outbox(Broker(f"{url}/a", "till"))):
                outbox.put(event(0, "end"))
    events = [json.loads(text) for topic, text in packets["publish"] if topic == "a/events"]
    assert events == [event(0, "end")] * 2
    assert packets["connect"][0] in packets["connect"][1:]  # A restart has the same client id.
    assert not [x for x in caplog.records if x.levelname == "WARNING"]


def test_a_late_subscriber_learns_each_regions_label_and_home_assistant_finds_them(tmp_path):
    def states():
        found = retained(broker.port)
        return [
            json.loads(found.get(f"a/state/{x}", "{}")).get("labels") for x in ("gate", "b%2F%23")
        ]

    with Mosquitto(tmp_path) as broker:
        outbox = Outbox(Broker(f"{broker.url}/a", "till", ["gate", "b/#"], home_assistant=True))
        eventually(lambda: states() == [[], []])
        outbox.put(event(0, region="gate", label="open"))
        outbox.put(event(1, region="b/#", label=None))
        eventually(lambda: states() == [["open"], [None]])
        found = retained(broker.port)
        outbox.put(event(0, "end", region="gate", label="open"))
        outbox.close()
        assert states() == [[], [None]]
    assert json.loads(found["a/state/gate"]) == {
        "region": "gate",
        "label": "open",
        "labels": ["open"],
    }
    configs = {
        (parts[1], parts[2]): json.loads(text)
        for topic, text in found.items()
        if (parts := re.fullmatch(r"homeassistant/(\w+)/([A-Za-z0-9_-]+)/config", topic))
    }
    assert sorted((component, x["state_topic"]) for (component, _), x in configs.items()) == [
        ("event", "a/events"),
        ("sensor", "a/state/b%2F%23"),
        ("sensor", "a/state/gate"),
    ]
    for (component, unique), config in configs.items():
        assert (config["unique_id"], found[config["availability_topic"]]) == (unique, "online")
        assert config.get("event_types") == (["start", "end"] if component == "event" else None)
    assert len({x["device"]["identifiers"][0] for x in configs.values()}) == 1


def test_a_broker_is_restarted_in_mid_stream(tmp_path, caplog):
    def numbers():
        return list(
            dict.fromkeys(int(json.loads(x)["id"]) for x in texts(messages, "shop/7/events"))
        )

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
    [
        ("hunter2", "ca_file", ""),
        ("hunter2", "system", ""),
        ("hunter3", "ca_file", "Not authorized"),
        ("hunter2", None, "certificate"),
    ],
)
def test_a_broker_with_a_password_and_tls(
    tmp_path, monkeypatch, caplog, impatient, password, trusted, words
):
    (chain, key), users = certificate(tmp_path), tmp_path / "users"
    broker = Mosquitto(tmp_path, f"password_file {users}", f"certfile {chain}", f"keyfile {key}")
    subprocess.run(["mosquitto_passwd", "-c", "-b", users, "a@shop", "hunter2"], check=True)
    monkeypatch.setenv(PASSWORD_VARIABLE, password)
    if trusted == "system":
        monkeypatch.setenv("SSL_CERT_FILE", str(chain))
    url = f"mqtts://a%40shop@127.0.0.1:{broker.port}"
    with broker:
        outbox = Outbox(Broker(url, "till", ca_file=chain if trusted == "ca_file" else None))
        put(outbox, [0])
        eventually(lambda: caplog.messages or not outbox.waiting)
        impatient(outbox)
    assert outbox.waiting == bool(words)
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
