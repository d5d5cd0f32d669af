"""The web example in headless Chromium."""

import importlib.util
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

WEB = Path(__file__).parents[2] / "examples" / "web"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
READY = bool(
    CHROMIUM and (WEB / "node_modules").is_dir() and importlib.util.find_spec("playwright")
)
NEEDS = "needs Chromium, playwright, and `npm install` in examples/web"
FLAGS = [
    *("--disable-quic", "--disable-background-networking", "--disable-component-update"),
    *("--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"),
]
SOFTWARE_GPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]


@contextmanager
def page_server(*arguments):
    """The example's server on a free port. Yields its address."""
    command = ["node", WEB / "serve.js", "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[1]
        finally:
            process.kill()


@contextmanager
def chromium(*flags):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*FLAGS, *flags])


def open_page(browser, url, accelerator="wasm", **options):
    page = browser.new_page(**options)
    page.set_default_timeout(120_000)
    page.goto(url)
    page.select_option("#accelerator", accelerator)  # Waits until the model has loaded.
    return page


def classify(page, path):
    """Chooses a photo, and waits for the last word on it."""
    page.set_input_files("#file", path)
    return settled(page)


def settled(page):
    page.wait_for_selector("#answer[aria-busy=false]")
    shown = {name: page.text_content(f"#{name}") for name in ("who", "time", "notice", "about")}
    best = page.locator("#labels span").all_text_contents()[:1]
    return {**shown, "label": "".join(best).removeprefix("Class ")}  # As `Result.label` has it.
