"""examples/web in Chromium, with a real server."""

import importlib.util
import re
import signal
import subprocess

import numpy as np
import pytest
from PIL import Image

import keras_janus as kj
from keras_janus.cloud.process import ServerProcess
from keras_janus.core.outputs import margin, scores
from keras_janus.media.preprocessing import Preprocessing
from tests.portable.browser import (
    CHROMIUM,
    SOFTWARE_GPU,
    WEB,
    chromium,
    classify,
    open_page,
    page_server,
)
from tests.portable.support import keras_outputs

pytestmark = pytest.mark.skipif(
    not (CHROMIUM and (WEB / "node_modules").is_dir() and importlib.util.find_spec("playwright")),
    reason="needs Chromium, playwright, and `npm install` in examples/web",
)
BROWSER, SERVER = "Answered in the browser", "Answered by the server"
SPLIT = "Started here, finished by the server"
TOKEN = "a-token-for-the-test"


@pytest.fixture(scope="module")
def pruned(tiny_model):
    return kj.prune(tiny_model, cost=0.6)


@pytest.fixture(scope="module")
def files(pruned, tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    parts = {"whole": pruned, "edge": kj.split(pruned, 2)[0]}
    return [kj.export_tflite(x, folder / f"{k}.tflite", portable=True) for k, x in parts.items()]


@pytest.fixture(scope="module")
def picture(tiny_model, photo, tmp_path_factory):
    """At the model's size, so that the browser's resize plays no part."""
    path = tmp_path_factory.mktemp("picture") / "picture.png"
    Image.fromarray(tiny_model.preprocessing.pixels(photo)).save(path)
    return path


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


def connect(page, server, margin=100, token=TOKEN):
    for name, value in {"server": server.url, "token": token, "margin": margin}.items():
        page.fill(f"#{name}", str(value))
        page.dispatch_event(f"#{name}", "change")


def assert_shows(page, model, picture, error=1e-4):
    wanted = keras_outputs(model, picture)
    best = np.argsort(-wanted)[:5]
    labels = page.locator("#labels span:first-child").all_text_contents()
    assert labels == [model.labels[index] for index in best]
    shown = page.locator("meter").evaluate_all("meters => meters.map(meter => meter.value)")
    np.testing.assert_allclose(shown, wanted[best], atol=error)


def wait_for(page, who):
    page.evaluate("document.getElementById('who').textContent = ''")
    page.wait_for_selector(f"#who:text-is('{who}')")


@pytest.mark.parametrize(("accelerator", "name"), [("wasm", "WebAssembly"), ("webgpu", "WebGPU")])
def test_the_browser_gives_keras_scores(visit, site, pruned, picture, accelerator, name):
    page = visit(site, accelerator)
    answer = classify(page, picture)
    assert answer["who"] == BROWSER
    # LiteRT.js would leave the GPU for a single operator that it cannot run there.
    assert answer["about"].endswith(name)
    assert re.fullmatch(r"\d+ ms", answer["time"])
    assert_shows(page, pruned, picture)


def test_only_unsure_photos_go_to_the_server(visit, site, server, tiny_model, pruned, picture):
    second, first = np.sort(keras_outputs(pruned, picture))[-2:]
    page, lead = visit(site), int(100 * (first - second))
    for threshold, who, model in [(lead, BROWSER, pruned), (lead + 1, SERVER, tiny_model)]:
        connect(page, server, threshold)
        assert classify(page, picture)["who"] == who
        assert_shows(page, model, picture)
    connect(page, server, token="wrong")
    answer = classify(page, picture)
    assert answer["who"] == BROWSER
    assert "refused" in answer["notice"]


def test_the_server_finishes_an_edge_half(visit, site, server, pruned, picture):
    page = visit(site)
    page.select_option("#mode", "edge")
    assert classify(page, picture)["notice"] == "An edge half needs a server."
    connect(page, server)
    assert classify(page, picture)["who"] == SPLIT
    assert_shows(page, pruned, picture)


def test_the_camera_outlasts_the_server(visit, tiny_bundle, site, picture):
    page = visit(site)
    with ServerProcess(tiny_bundle, "--engine", "litert", "--cors-origin", site) as server:
        connect(page, server)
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
    answer = classify(page, picture)
    assert (answer["who"], page.text_content("#camera")) == (BROWSER, "Start the camera")
    assert "out of reach" in answer["notice"]


def test_a_dropped_file_is_answered_or_refused_by_name(visit, site, pruned, picture):
    page = visit(site)
    drop = """([name, bytes]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        document.getElementById("view").dispatchEvent(
            new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    page.evaluate(drop, ["<b>notes</b>.txt", list(b"no picture")])
    page.wait_for_selector("#notice:has-text('cannot read <b>notes</b>.txt')")
    page.evaluate(drop, ["picture.png", list(picture.read_bytes())])
    page.wait_for_selector("meter")
    assert_shows(page, pruned, picture)


def test_labels_stay_text_and_fit_a_phone(visit, picture, tmp_path):
    labels = ["<img src=x onerror=alert(1)>", "long" * 60]
    model = kj.ViT((48, 48, 1), 8, 1, 1, 8, labels=labels)
    with page_server(kj.export_tflite(model, tmp_path / "m.tflite", "int8", portable=True)) as url:
        page = visit(url, viewport={"width": 320, "height": 640})
        classify(page, picture)
    assert sorted(page.locator("#labels span:first-child").all_text_contents()) == labels
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_pixels_and_margins_are_pythons(visit, site, photo):
    page = visit(site)
    fit = """async ([bytes, fit]) => {
        const image = await createImageBitmap(new Blob([new Uint8Array(bytes)]));
        return [...(await import("./pixels.js")).fitted(image, fit)];
    }"""
    for size, resize in [((32, 40), None), ((32, 32), 40), ((24, 40), 30), ((32, 32), (36, 44))]:
        got = page.evaluate(fit, [list(photo.read_bytes()), {"size": size, "resize": resize}])
        assert np.abs(got - Preprocessing(size, resize).pixels(photo).ravel()).mean() < 1.5
    lead = "async ([scores, kind]) => (await import('./classify.js')).lead(scores, kind)"
    for logits, kind in [([1, 3, 2], "softmax"), ([4, -3, 2], "sigmoid"), ([-1], "sigmoid")]:
        got = page.evaluate(lead, [scores(np.array(logits), kind).tolist(), kind])
        assert got == pytest.approx(margin(np.array(logits), kind))


def test_a_file_that_is_missing_or_not_portable_is_named(browser, photo, tmp_path):
    command = ["node", WEB / "serve.js", tmp_path / "absent.tflite"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "absent.tflite is not a file" in done.stderr
    with page_server(photo) as url, browser.new_page() as page:
        page.goto(url)
        page.wait_for_selector(f"#notice:has-text('{photo.name} is cut short, or was not')")
