"""examples/web in Chromium, with a real server."""

import json
import re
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
from keras_janus.export.portable_file import export_portable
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
from tests.portable.support import keras_outputs, small_network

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
        wait_for(page, BROWSER)
        assert "gave no answer" in page.text_content("#notice")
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
    page.route("**/janus/v1/info", lambda route: route.fulfill(json={"name": "mock"}))
    page.route("**/infer", lambda route: None)  # A silent server.
    page.evaluate("() => { AbortSignal.timeout = () => new AbortController().signal; }")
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
    def binary(values, count=None):
        output = {"name": "scores", "datatype": "FP32", "shape": [1, count or len(values)]}
        head = json.dumps({"outputs": [output]}).encode()
        headers = {"Inference-Header-Content-Length": str(len(head))}
        return {"body": head + np.float32(values).tobytes(), "headers": headers}

    page, replies = visit(site), []
    page.route("**/janus/v1/info", lambda route: route.fulfill(json={"name": "mock"}))
    page.route("**/infer", lambda route: route.fulfill(**replies[-1]))
    connect(page, site)
    for reply, cause in [
        ({"body": ""}, "does not answer as"),
        ({"body": "<p>Please log in first.</p>\n"}, "does not answer as"),
        (binary([0.1] * 6, count=7), "does not answer as"),
        (binary([0.5, 0.5]), "must give 7 scores. Received: 2"),
        (binary([np.nan] * 7), "from 0 to 1. Received: NaN"),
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
