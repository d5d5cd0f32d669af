"""`watch` with regions and events, on a taught bundle."""

import json
import re
import shutil
import signal
import subprocess
import sys
import traceback

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.bundle.folder import BundleFolder
from keras_janus.cli.watch import EventOptions
from keras_janus.edge.delivery import Outbox
from keras_janus.edge.mqtt import Broker
from tests.events.support import Mosquitto, free_port, scraped, subscribed, texts, webhook
from tests.pages import CHECKPOINTS, ROOT
from tests.streams.support import eventually
from tests.video.films import write

COLOURS = {"empty": "grey", "tomato": "red", "lime": "lime", "plum": "blue"}
ITEMS = ["tomato", "tomato", "lime", "plum", "lime"]
REGIONS = ["--region", "plate=0,0,0.5,1", "--region", "0.5,0,1,1"]
EVENTS = ["--events", "--ignore", "empty", "--known-share", "1", *REGIONS]


def picture(label):
    return np.asarray(Image.new("RGB", (32, 32), COLOURS[label]))


def film_of(path, labels):
    return write(path, [np.hstack([picture(x), picture("empty")]) for x in labels], rate=10)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    model = kj.ViT.from_preset(CHECKPOINTS / "siglip")
    folder = kj.export_bundle(model, tmp_path_factory.mktemp("taught"), quantize=None)
    with kj.Client(folder) as client:
        for label in COLOURS:
            client.teach(picture(label), label)
    return folder


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Each item lies on the plate for a second, after a second of nothing."""
    labels = [label for item in ITEMS for label in ["empty"] * 10 + [item] * 10]
    return film_of(tmp_path_factory.mktemp("films") / "film.mp4", labels)


def test_five_items_give_five_events_to_each_receiver(cli, taught, film, tmp_path):
    with Mosquitto(tmp_path) as broker, subscribed(broker.port) as messages, webhook() as hook:
        receivers = ["--mqtt", broker.url, "--webhook", hook[0], "--name", "till"]
        lines = cli("watch", taught, film, *EVENTS, *receivers, "--json").stdout.splitlines()
        eventually(lambda: "offline" in texts(messages, "keras-janus/till/availability"))
    records = [json.loads(line) for line in lines]
    assert [(x["kind"], x["label"]) for x in records] == [
        (kind, item) for item in ITEMS for kind in ("start", "end")
    ]
    assert [x["seconds"] for x in records] == [*range(1, 10), 9.9]
    assert {(x["device"], x["region"]) for x in records} == {("till", "plate")}
    assert texts(messages, "keras-janus/till/events") == lines
    assert [record for *_, record in hook[1]] == records


def test_a_collected_picture_is_taught_as_the_camera_saw_it(cli, taught, tmp_path):
    bundle, folder = shutil.copytree(taught, tmp_path / "copy"), tmp_path / "collected"
    odd = np.hstack([np.asarray(Image.new("RGB", (32, 32), "yellow")), picture("empty")])
    film = write(tmp_path / "film.mp4", [odd] * 5, rate=10)
    cli("watch", bundle, film, *EVENTS, "--collect", folder)
    (path,) = folder.glob("*_plate_*.jpg")
    (folder / "lemon").mkdir()
    kj.Bundle(bundle).teach(path.rename(folder / "lemon" / path.name), label="lemon")
    assert BundleFolder.open(bundle).lessons.lessons[-1].region == (0, 0, 0.5, 1)
    with kj.Client(bundle) as client:
        results = client.stream(film, region=(0, 0, 0.5, 1), collect=tmp_path / "more")
        assert {result.label for result in results} == {"lemon"}
    assert len(list((tmp_path / "more").glob("*_lemon_*.jpg"))) == 1


def test_a_lost_event_fails_the_command(cli, taught, film):
    with webhook(lambda record: 422 if record["label"] == "plum" else 200) as (url, _):
        done = cli("watch", taught, film, *EVENTS, "--webhook", url, status=1)
    assert f"never reached {url}: 2" in done.stderr


@pytest.mark.parametrize(
    ("number", "status"),
    [
        (signal.SIGTERM, 0),
        pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, -9, marks=pytest.mark.slow),
    ],
)
def test_a_signal_ends_the_open_event_and_the_availability(taught, tmp_path, number, status):
    film, port = film_of(tmp_path / "film.mp4", ["lime"] * 600), free_port()
    with Mosquitto(tmp_path) as broker, subscribed(broker.port) as messages:
        command = [sys.executable, "-m", "keras_janus", "watch", taught, film, "--live", *EVENTS]
        command += ["--mqtt", f"{broker.url}/a", "--metrics-port", str(port), "--hold-seconds=0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                eventually(lambda: texts(messages, "a/events"))
                eventually(lambda: not scraped(port)["waiting_events", "mqtt"])
                samples = scraped(port)
            finally:
                process.send_signal(number)
            lines = process.stdout.read().splitlines()
        eventually(lambda: texts(messages, "a/availability") == ["online", "offline"])
        Outbox(Broker(f"{broker.url}/a", "the next start")).close()
        eventually(lambda: len(texts(messages, "a/availability")) == 4)
    assert process.returncode == status
    assert samples["frames_total", "lime", "plate"] > 0
    assert samples["lost_events_total", "mqtt"] == 0
    assert ", plate: start lime " in lines[0]
    assert [json.loads(x)["reason"] for x in texts(messages, "a/events")] == [None, "stopped"]
    if status >= 0:
        assert lines[1].endswith("plate: end lime (stopped)")


def test_a_lesson_in_mid_stream_leaves_the_open_event_open(taught, tmp_path, caplog):
    caplog.set_level("INFO", "keras_janus")
    odd = np.asarray(Image.new("RGB", (32, 32), "yellow"))
    frames = [picture("lime")] * 20 + [odd] * 10
    with kj.Client(shutil.copytree(taught, tmp_path / "copy"), known_share=1) as client:
        stream = client.events(frames, fps=10, skip_unchanged=True, smooth_seconds=0.01)
        events = [next(stream)]
        client.teach(odd, "lemon")
        events += stream
    assert [(x.label, x.seconds) for x in events[::2]] == [("lime", 0), ("lemon", 2)]
    assert events[0].model != events[2].model
    assert f"The model {events[2].model} answers from now on" in caplog.messages


def test_events_take_one_region_as_a_stream_does(taught):
    frames = [np.hstack([picture("lime"), picture("plum")])] * 10
    with kj.Client(taught, known_share=1) as client:
        events = list(client.events(frames, fps=10, region=(0.5, 0, 1, 1)))
    assert [(x.region, x.label) for x in events] == [(None, "plum")] * 2
    np.testing.assert_array_equal(events[0].image, picture("plum"))


def test_each_camera_of_a_host_has_its_own_topic_whatever_its_password():
    sources = "0", "1", "rtsp://a:old@camera/live", "rtsp://a@camera/live"
    keys = [EventOptions(mqtt="mqtt://127.0.0.1").receivers(x, [], None)[0].key for x in sources]
    assert len(set(keys)) == 3
    assert keys[2] == keys[3]


def test_changes_go_by_the_region(cli, taught, film):
    done = cli("watch", taught, film, *REGIONS, "--changes", "--json", "--known-share", "1")
    rows = [(x["region"], x["label"]) for x in map(json.loads, done.stdout.splitlines())]
    assert rows.pop(1) == ("2", "empty")
    assert rows == [("plate", label) for item in ITEMS for label in ("empty", item)]


def test_a_frame_is_saved_with_the_regions_drawn(cli, taught, tmp_path):
    film = write(tmp_path / "film.mp4", [np.zeros((100, 200, 3), np.uint8)] * 3)
    cli(
        "watch", taught, film, "--region", "a=0.25,0.2,0.75,0.9", "--save-frame", tmp_path / "a.png"
    )
    drawn = np.asarray(Image.open(tmp_path / "a.png")).max(axis=-1) > 128
    rows, columns = np.nonzero(drawn)
    assert drawn.shape == (100, 200)
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (50, 20, 149, 89)
    assert drawn[22:40, 52:70].any()
    assert not drawn[40:88, 52:148].any()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--ignore empty", "--ignore needs --events"),
        ("--events --home-assistant", "--home-assistant needs --mqtt"),
        ("--metrics-host 127.0.0.1", "--metrics-host needs --metrics-port"),
        ("--events --ignore emtpy", "such as 'empty'"),
        ("--region 0,0,640,480", "Received: --region '0,0,640,480'"),
        ("--region a=0,0,1,1 --region a=0,0,1,1", "Two regions are named 'a'"),
    ],
)
def test_refusals(cli, taught, film, arguments, words):
    assert words in cli("watch", taught, film, *arguments.split(), status=1).stderr


@pytest.mark.slow
def test_the_example(tmp_path):
    rng, labels = np.random.default_rng(0), ["lime", "plum", "tomato"]
    for label in labels:
        (folder := tmp_path / "photos" / label).mkdir(parents=True)
        for index in range(9):  # The last is filmed, and is the most typical.
            pixels = picture(label) + rng.integers(-30, 30, 3) * (index < 8)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.png")
        (folder / "Thumbs.db").write_bytes(b"no photo")
    bundle = kj.export_bundle(kj.ViT.from_preset(CHECKPOINTS / "siglip"), tmp_path / "bundle")
    with Mosquitto(tmp_path) as broker:
        command = [sys.executable, ROOT / "examples" / "photos_to_events.py", folder.parent]
        text = subprocess.check_output([*command, broker.url, "--bundle", bundle], text=True)
    assert re.findall(r"broker: (\w+) (\w+)", text) == [
        (kind, label) for label in (labels * 2)[:5] for kind in ("start", "end")
    ]
    refused = subprocess.run([*command, broker.url], capture_output=True, text=True)
    assert refused.stderr.startswith("Cannot reach the broker")


@pytest.mark.parametrize(
    "url",
    [
        "http://shop:hunter2@{}",
        "http://{}/hunter2?token=hunter2",
        "http://shop:hunter2/x@{}",
        "shop:hunter2@{}",
    ],
)
def test_no_message_shows_the_servers_secret(taught, url, caplog):
    url, told = url.format(f"127.0.0.1:{free_port()}"), ""
    try:
        kj.Client(taught, url).close()
    except ValueError as error:
        told = "".join(traceback.format_exception(error))
    assert "No answer from http://127.0.0.1" in caplog.text or "must look like" in told
    assert "hunter2" not in told + caplog.text
