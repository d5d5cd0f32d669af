"""examples/web in Chromium, with a real server."""

import json
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.cloud.server import ServerProcess
from keras_janus.core.task import TASKS
from keras_janus.export.bundles import model_hash
from keras_janus.export.metadata import asking
from keras_janus.export.tflite import export_portable
from tests.portable.browser import (
    NEEDS,
    READY,
    SOFTWARE_GPU,
    WEB,
    chromium,
    classify,
    open_page,
    page_server,
    settled,
)
from tests.portable.support import described, keras_outputs, small_network
from tests.teaching.support import COLOURS, paint

pytestmark = pytest.mark.skipif(not READY, reason=NEEDS)
BROWSER, SERVER = "Answered in the browser", "Answered by the server"
SPLIT = "Started here, finished by the server"
TOKEN = "a-token-for-the-test"
DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.getElementById("view").dispatchEvent(
        new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
# A camera that shows `window.colour`.
PAINTED_CAMERA = """() => {
    const context = document.createElement("canvas").getContext("2d");
    window.colour = "red";
    setInterval(() => { context.fillStyle = colour; context.fillRect(0, 0, 300, 150); }, 30);
    navigator.mediaDevices.getUserMedia = async () => context.canvas.captureStream();
}"""
NEVER_TIME_OUT = "() => { AbortSignal.timeout = () => new AbortController().signal; }"
# Keeps each stream, and gives it to the page only once the test has called `allow()`.
ASK_FOR_THE_CAMERA = """() => {
    const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
    const allowed = new Promise((resolve) => { window.allow = resolve; });
    window.streams = [];
    navigator.mediaDevices.getUserMedia = async (wanted) => {
        await allowed;
        streams.push(await open(wanted));
        return streams.at(-1);
    };
}"""


@pytest.fixture(scope="module")
def pruned(tiny_model):
    return kj.prune(tiny_model, cost=0.6)


@pytest.fixture(scope="module")
def files(pruned, tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    parts = {"whole": pruned, "edge": kj.split(pruned, 2)[0]}
    return [kj.export_tflite(x, folder / f"{k}.tflite", portable=True) for k, x in parts.items()]


@pytest.fixture(scope="module")
def site(files):
    with page_server(*files) as url:
        yield url


@pytest.fixture(scope="module")
def server(tiny_bundle, site):
    flags = "--engine", "litert", "--cors-origin", site
    with ServerProcess(tiny_bundle, *flags, KERAS_JANUS_TOKEN=TOKEN) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium(*SOFTWARE_GPU) as running:
        yield running


@pytest.fixture
def visit(browser):
    pages, errors = [], []

    def open_one(*arguments, **options):
        pages.append(open_page(browser, *arguments, **options))
        pages[-1].on("pageerror", lambda error: errors.append(error))
        return pages[-1]

    yield open_one
    for page in pages:
        page.close()
    assert errors == []


def connect(page, url, margin=100, token=TOKEN):
    # Each change answers the photo again. With the address last, only that one sends a request.
    for name, value in {"token": token, "margin": margin, "server": url}.items():
        page.fill(f"#{name}", str(value))
        page.dispatch_event(f"#{name}", "change")


def mock_server(page):
    """All but its answers."""
    page.route("**/janus/v1/info", lambda route: route.fulfill(json={"name": "mock"}))
    page.route("**/versions/*", lambda route: route.fulfill(json={"outputs": [{"name": "scores"}]}))


def binary(values, count=None):
    output = {"name": "scores", "datatype": "FP32", "shape": [1, count or len(values)]}
    head = json.dumps({"outputs": [output]}).encode()
    headers = {"Inference-Header-Content-Length": str(len(head))}
    return {"body": head + np.float32(values).tobytes(), "headers": headers}


def assert_shows(page, model, photo, error=1e-4):
    wanted = keras_outputs(model, photo)
    best = np.argsort(-wanted)[:5]
    labels = page.locator("#labels span:first-child").all_text_contents()
    assert labels == [model.labels[index] for index in best]
    shown = page.locator("meter").evaluate_all("meters => meters.map(meter => meter.value)")
    np.testing.assert_allclose(shown, wanted[best], atol=error)


def wait_for(page, who):
    page.evaluate("document.getElementById('who').textContent = ''")
    page.wait_for_selector(f"#who:text-is('{who}')")


@pytest.mark.parametrize(("accelerator", "name"), [("wasm", "WebAssembly"), ("webgpu", "WebGPU")])
def test_the_browser_gives_keras_scores(visit, site, pruned, photo, accelerator, name):
    page = visit(site, accelerator)
    answer = classify(page, photo)
    assert answer["who"] == BROWSER
    # LiteRT.js would leave the GPU for a single operator that it cannot run there.
    assert answer["about"].endswith(name)
    assert re.fullmatch(r"\d+ ms", answer["time"])
    assert_shows(page, pruned, photo)


def test_only_unsure_photos_go_to_the_server(visit, site, server, tiny_model, pruned, photo):
    second, first = np.sort(keras_outputs(pruned, photo))[-2:]
    page, lead = visit(site), int(100 * (first - second))
    for threshold, who, model in [(lead, BROWSER, pruned), (lead + 1, SERVER, tiny_model)]:
        connect(page, server.url, threshold)
        answer = classify(page, photo)
        assert answer["who"] == who
        assert ("WebAssembly" in answer["about"]) == (who == BROWSER)
        assert ("server" in answer["about"]) == (who == SERVER)
        assert_shows(page, model, photo)
    connect(page, server.url, token="wrong")
    answer = classify(page, photo)
    assert answer["who"] == BROWSER
    assert "refused" in answer["notice"]


def test_the_server_finishes_an_edge_half(visit, site, server, pruned, photo):
    page = visit(site)
    page.select_option("#mode", "edge")
    assert classify(page, photo)["notice"] == "An edge half needs a server."
    connect(page, server.url)
    answer = classify(page, photo)
    assert answer["who"] == SPLIT
    assert answer["about"].endswith("block 2 on WebAssembly, and the rest on the server")
    assert_shows(page, pruned, photo)


def test_the_camera_outlasts_the_server(visit, tiny_bundle, site, photo):
    page = visit(site)
    with ServerProcess(tiny_bundle, "--engine", "litert", "--cors-origin", site) as server:
        connect(page, server.url)
        page.click("#camera")
        wait_for(page, SERVER)
        server.process.send_signal(signal.SIGSTOP)
        page.wait_for_selector("#notice:has-text('gave no answer')")
        assert page.text_content("#who") == BROWSER
        server.process.send_signal(signal.SIGCONT)
        wait_for(page, SERVER)
    for mode in ("whole", "edge", "edge"):
        page.select_option("#mode", mode)
        wait_for(page, BROWSER)
    answer = classify(page, photo)
    assert (answer["who"], page.text_content("#camera")) == (BROWSER, "Start the camera")
    assert "out of reach" in answer["notice"]


def test_a_dropped_file_is_answered_or_refused_by_name(visit, site, pruned, photo):
    page = visit(site)
    page.evaluate(DROP, ["<b>notes</b>.txt", list(b"no picture")])
    page.wait_for_selector("#notice:has-text('cannot read <b>notes</b>.txt')")
    page.evaluate(DROP, ["picture.png", list(photo.read_bytes())])
    page.wait_for_selector("meter")
    assert_shows(page, pruned, photo)


def test_labels_stay_text_and_fit_a_phone(visit, photo, tmp_path):
    labels = ["<img src=x onerror=alert(1)>", "long" * 60]
    model = kj.ViT((48, 48, 1), 8, 1, 1, 8, labels=labels)
    with page_server(kj.export_tflite(model, tmp_path / "m.tflite", "int8", portable=True)) as url:
        page = visit(url, viewport={"width": 320, "height": 640})
        classify(page, photo)
    assert sorted(page.locator("#labels span:first-child").all_text_contents()) == labels
    assert page.evaluate("document.documentElement.scrollWidth") == 320


@pytest.mark.parametrize(("width", "height"), [(667, 375), (568, 320), (375, 667)])
def test_a_phone_shows_the_picture_and_its_labels_together(visit, site, photo, width, height):
    page = visit(site, viewport={"width": width, "height": height})
    classify(page, photo)
    page.evaluate("scrollTo(0, 0)")
    for part in ("#photo", "#camera", "#labels"):
        box = page.locator(part).bounding_box()
        assert box["x"] + box["width"] <= width
        assert 40 < box["height"] <= height - box["y"]


def test_a_screen_reader_hears_the_answer_and_the_controls(visit, site, pruned, photo):
    page, wanted = visit(site), keras_outputs(pruned, photo)
    classify(page, photo)
    heard = f"{pruned.labels[wanted.argmax()]}, {wanted.max():.1%}. {BROWSER}."
    assert page.get_by_role("status").all_text_contents() == [heard]
    # Chromium's own tree: Playwright works names out by other rules.
    nodes = page.context.new_cdp_session(page).send("Accessibility.getFullAXTree")["nodes"]
    names = {x["role"]["value"]: x["name"]["value"] for x in nodes if "name" in x}
    assert names["slider"] == "Ask the server when the best label leads by less than 20%"


def test_a_transparent_picture_is_shown_as_it_is_classified(visit, site, pruned, tmp_path):
    Image.new("RGBA", (40, 40), (0, 0, 200, 0)).save(tmp_path / "clear.png")
    page = visit(site)
    classify(page, tmp_path / "clear.png")
    assert_shows(page, pruned, np.full((40, 40, 3), 255, np.uint8))
    page.locator("#photo").screenshot(path=tmp_path / "shown.png")
    with Image.open(tmp_path / "shown.png") as shown:
        assert shown.getpixel((shown.width // 2, shown.height // 2))[:3] == (255, 255, 255)


def test_a_photo_dropped_while_the_model_loads_waits_for_it(browser, site, pruned, photo):
    with browser.new_page() as page:
        held = []
        page.route("**/models/0", lambda route: held.append(route))
        with page.expect_request("**/models/0"):
            page.goto(site)
        page.evaluate(DROP, [photo.name, list(photo.read_bytes())])
        page.wait_for_selector("#photo")
        assert page.text_content("#who") == "Working…"
        held[0].continue_()
        assert settled(page)["who"] == BROWSER
        assert_shows(page, pruned, photo)


@pytest.mark.parametrize("mode", ["whole", "edge"])
def test_a_new_photo_clears_the_answer_and_cancels_its_request(visit, site, photos, mode):
    page, (first, second) = visit(site), sorted(photos.iterdir())[:2]
    mock_server(page)
    page.route("**/infer", lambda route: None)  # A silent server.
    page.evaluate(NEVER_TIME_OUT)
    page.select_option("#mode", mode)
    classify(page, first)
    with page.expect_request("**/infer"):
        connect(page, site)
    with page.expect_event("requestfailed"), page.expect_request("**/infer"):
        page.set_input_files("#file", second)
    assert page.get_attribute("#answer", "aria-busy") == "true"
    if mode == "edge":
        assert (page.text_content("#who"), page.text_content("#labels")) == ("Working…", "")
    else:
        connect(page, site, margin=0)
        assert classify(page, first)["notice"] == ""


def test_a_reply_that_is_not_scores_leaves_the_browsers_answer(visit, site, pruned, photo):
    page, replies = visit(site), []
    mock_server(page)
    page.route("**/infer", lambda route: route.fulfill(**replies[-1]))
    connect(page, site)
    for reply, cause in [
        ({"body": ""}, "does not answer as"),
        ({"body": "<p>Please log in first.</p>\n"}, "does not answer as"),
        (binary([0.1] * 6, count=7), "does not answer as"),
        (binary([0.5, 0.5]), "must give 7 scores. Received: 2"),
        (binary([np.nan] * 7), "from 0 to 1. Received: NaN"),
        ({"status": 502, "json": {"error": {"message": "No upstream"}}}, "502: No upstream"),
        ({"status": 403, "json": {"message": "Forbidden"}}, "403: Forbidden"),
        ({"status": 500, "json": {"error": [{"code": 7}]}}, "status 500."),
        ({"status": 503, "body": "null"}, "status 503."),
        ({"status": 504, "body": "<h1>Gateway Timeout</h1>"}, "status 504."),
    ]:
        replies.append(reply)
        answer = classify(page, photo)
        assert answer["who"] == BROWSER
        assert cause in answer["notice"]
        assert_shows(page, pruned, photo)
    replies.append(binary(np.eye(7)[3]))
    assert classify(page, photo)["who"] == SERVER


def test_a_double_click_starts_one_camera_and_stopping_clears_its_labels(visit, site):
    page = visit(site)
    page.evaluate(ASK_FOR_THE_CAMERA)
    page.dblclick("#camera")
    page.evaluate("allow()")
    page.wait_for_selector("meter")
    assert page.evaluate("streams.map(stream => stream.active)") == [True]
    page.click("#camera")
    page.evaluate(
        "async () => { for (const _ of Array(5)) await new Promise(requestAnimationFrame) }"
    )
    assert page.evaluate("streams.map(stream => stream.active)") == [False]
    assert page.text_content("#answer").strip() == "The camera is off"


def test_a_camera_that_is_allowed_late_leaves_the_photo(visit, site, pruned, photo):
    page = visit(site)
    page.evaluate(ASK_FOR_THE_CAMERA)
    page.click("#camera")
    classify(page, photo)
    page.evaluate("allow()")
    page.wait_for_function("streams.length && !streams[0].active")
    assert page.is_visible("#photo")
    assert_shows(page, pruned, photo)


def test_margins_are_pythons(visit, site):
    page = visit(site)
    lead = "async ([scores, kind]) => (await import('./classify.js')).lead(scores, kind)"
    for logits, kind in [([1, 3, 2], "softmax"), ([4, -3, 2], "sigmoid"), ([-1], "sigmoid")]:
        got = page.evaluate(lead, [TASKS[kind].scores(np.array(logits)).tolist(), kind])
        assert got == pytest.approx(TASKS[kind].margin(np.array(logits)))


def test_a_file_that_is_missing_or_not_portable_is_named(browser, photo, tmp_path):
    command = ["node", WEB / "serve.js", tmp_path / "absent.tflite"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "absent.tflite is not a file" in done.stderr
    with page_server(photo) as url, browser.new_page() as page:
        page.goto(url)
        page.wait_for_selector(f"#notice:has-text('{photo.name} is cut short, or was not')")


def test_a_small_network_sends_the_pixels_of_the_servers_model(
    tiny_model, tiny_bundle, visit, photo, tmp_path
):
    small = small_network(labels=tiny_model.labels)
    behind = asking(model_hash(tiny_model), tiny_model.preprocessing)
    path = export_portable(small, tmp_path / "small.tflite", None, **behind)
    with (
        page_server(path) as url,
        ServerProcess(tiny_bundle, "--engine", "litert", "--cors-origin", url) as running,
    ):
        page = visit(url)
        logits = np.asarray(small.model(small.preprocessing.batch(photo)))
        assert classify(page, photo)["label"] == small.labels[logits.argmax()]
        connect(page, running.url, token="")
        assert classify(page, photo)["who"] == SERVER
        assert_shows(page, tiny_model, photo)


@pytest.fixture(scope="module")
def own_site(created, tmp_path_factory):
    path = created.write_tflite(tmp_path_factory.mktemp("own") / "own.tflite")
    with page_server(path) as url:
        yield url, described(path)


def test_unknown_is_said_and_goes_to_a_server_with_the_same_classes(
    visit, own_site, created, album, tmp_path
):
    (url, told), red, junk = own_site, album / "fresh/red/00.png", tmp_path / "junk.png"
    Image.new("RGB", (40, 40), "magenta").save(junk)
    page = visit(url)
    assert float(page.input_value("#margin")) == pytest.approx(min(100 * told["margin"], 100))
    assert classify(page, red)["label"] == "red"
    assert classify(page, junk)["label"] == "Unknown"
    assert "%" not in page.text_content("#answer") + page.text_content("#announcement")
    served = kj.Bundle(shutil.copytree(created, tmp_path / "served"))
    with ServerProcess(tmp_path / "served", "--engine", "litert", "--cors-origin", url) as running:
        for margin, picture, who, label in [
            (0, red, BROWSER, "red"),
            (0, junk, SERVER, "Unknown"),
            (100, red, SERVER, "red"),
        ]:
            connect(page, running.url, margin, token="")
            answer = classify(page, picture)
            assert (answer["who"], answer["label"]) == (who, label)
        served.forget(label="white")
        served.teach(paint(tmp_path / "more", ["white"]) / "white", label="snow")
        running.process.send_signal(signal.SIGHUP)
        for _ in range(200):  # Until it has reloaded, with as many classes as before.
            if (answer := classify(page, red))["who"] == BROWSER:
                break
    assert answer["label"] == "red"
    assert 'a server without "white"' in answer["notice"]


def test_the_servers_classes_may_be_in_another_order(visit, site, pruned, photo):
    page, labels = visit(site), list(pruned.labels)
    mock_server(page)
    metadata = {"outputs": [{"name": "scores"}], "parameters": {"labels": labels[::-1]}}
    page.route("**/versions/*", lambda route: route.fulfill(json=metadata))
    page.route("**/infer", lambda route: route.fulfill(**binary(np.eye(7)[0])))
    connect(page, site)
    answer = classify(page, photo)
    assert (answer["who"], answer["label"]) == (SERVER, labels[-1])


def test_the_camera_does_not_wait_for_a_slow_server(visit, own_site):
    (url, told), held = own_site, []
    page = visit(url)
    mock_server(page)
    page.route("**/infer", lambda route: held.append(route))
    page.evaluate(NEVER_TIME_OUT)
    page.evaluate(PAINTED_CAMERA)
    connect(page, url)

    def show(colour):
        page.evaluate(f"colour = 'rgb{COLOURS[colour]}'")
        page.wait_for_selector(f"#labels li:first-child span:text-is('{colour}')")
        assert page.text_content("#who") == BROWSER

    def reply(label):
        with page.expect_request("**/infer"):  # The next frame's.
            held[-1].fulfill(**binary(np.eye(5)[told["labels"].index(label)]))

    page.evaluate(f"colour = 'rgb{COLOURS['red']}'")
    with page.expect_request("**/infer"):
        page.click("#camera")
    show("red")
    show("green")
    assert len(held) == 1
    reply("white")  # About a scene that has gone.
    wait_for(page, BROWSER)
    show("green")
    reply("yellow")  # About this one.
    wait_for(page, SERVER)
    assert page.text_content("#labels span") == "yellow"
    show("blue")


@pytest.mark.parametrize(("width", "height"), [(1280, 800), (375, 667), (320, 568), (667, 375)])
def test_nothing_moves_and_a_failure_is_in_view(visit, site, server, photo, width, height):
    page = visit(site, viewport={"width": width, "height": height})
    page.evaluate("""() => {
        window.layouts = new Set();
        const parts = [...document.querySelectorAll("main, #sources, #answer, #settings, #margin")];
        const note = () => layouts.add(String(parts.map((x) => [x.offsetTop, x.offsetHeight])));
        new MutationObserver(note).observe(document.body, {subtree: true, childList: true});
        note();
    }""")
    classify(page, photo)
    connect(page, server.url)
    assert settled(page)["who"] == SERVER
    page.select_option("#mode", "edge")
    assert settled(page)["who"] == SPLIT
    connect(page, server.url, token="wrong")
    assert "refused" in settled(page)["notice"]
    assert page.evaluate("layouts.size") == 1
    for scrolled in (0, 10_000):
        page.evaluate(f"scrollTo(0, {scrolled})")
        box = page.locator("#notice").bounding_box()
        assert 0 <= box["y"] < box["y"] + box["height"] <= height


def test_what_a_browser_would_misread_is_refused_by_cause(visit, site, tmp_path):
    page = visit(site)
    for picture, cause in [
        (Image.new("L", (70000, 300), 200), "at most 32767 pixels. Received: 70000x300"),
        (Image.new("L", (30, 70000), 200), "at most 32767 pixels. Received: 30x70000"),
        (Image.fromarray(np.full((40, 40), 4095, np.uint16)), "16 bits"),
    ]:
        picture.save(tmp_path / "odd.png")
        answer = classify(page, tmp_path / "odd.png")
        assert (answer["who"], answer["label"]) == ("No answer", "")
        assert cause in answer["notice"]
    page.evaluate("""() => {
        const dataTransfer = new DataTransfer();
        dataTransfer.setData("text/uri-list", location.href);
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }""")
    assert "a link" in page.text_content("#notice")
