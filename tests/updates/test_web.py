"""Updating from static web servers, all on loopback."""

import base64
import email.utils
import gzip
import re
import shutil
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from keras_janus.bundle import fetching, sources
from keras_janus.bundle.manifest import BundleError
from keras_janus.edge.updating import roll_back, update_device
from tests.server.support import certificate
from tests.updates.support import (
    NEW,
    OLD,
    THIRD,
    assert_answers_as,
    contents,
    device_files,
    manifest_of,
    site,
    with_file,
)

*_, LAST = (x["name"] for k, x in manifest_of(NEW)["files"].items() if k != "cloud")


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return certificate(tmp_path_factory.mktemp("tls"))


@pytest.mark.parametrize("path", ["/my café", "/my%20caf%C3%A9/", "/my café/manifest.json?k=1"])
def test_only_a_devices_files_are_fetched(device, tmp_path, path):
    shutil.copytree(NEW, tmp_path / "my café")
    with site(tmp_path) as server:
        update_device(device, server.url + path)
    assert_answers_as(device, NEW)
    assert sorted(x.name for x in server.asked) == sorted({"manifest.json", *device_files(NEW)})
    assert {x.path.partition("?")[2] for x in server.asked} == {path.partition("?")[2]}


def test_https_is_verified(device, tls):
    with site(NEW, certificate=tls) as server:
        with pytest.raises(OSError, match=r"not trusted.*ca_file"):
            update_device(device, server.url)
        with pytest.raises(OSError, match=r"not trusted.*mismatch"):
            update_device(device, server.url.replace("127.0.0.1", "localhost"), tls[0])
        assert not server.asked
        update_device(device, server.url, tls[0])
    assert_answers_as(device, NEW)


def _to(server):
    return lambda request: request.reply(status=302, Location=server.url + request.path)


def test_a_redirect_never_leads_from_https_to_http(device, tls):
    with site(NEW) as plain, site(NEW, _to(plain), tls) as secure:
        with pytest.raises(OSError, match="redirects to http,"):
            update_device(device, secure.url, tls[0])
        assert not plain.asked


@pytest.mark.parametrize("login", ["shop:p%40ss@", "shop@"])
def test_a_login_follows_redirects_only_on_its_own_server(device, tls, login, monkeypatch):
    monkeypatch.setenv("KERAS_JANUS_UPDATE_PASSWORD", "p@ss" if login == "shop@" else "wrong")

    def moved(request):
        place = store.url if request.path.startswith("/v2/") else "/v2"
        return request.reply(status=307, Location=f"{place}/{request.name}")

    with site(NEW, certificate=tls) as store, site(NEW, moved) as front:
        update_device(device, front.url.replace("//", f"//{login}"), tls[0])
    assert_answers_as(device, NEW)
    signed = f"Basic {base64.b64encode(b'shop:p@ss').decode()}"
    assert {x.headers["Authorization"] for x in front.asked} == {signed}
    assert {x.headers["Authorization"] for x in store.asked} == {None}


@pytest.mark.parametrize(
    "url",
    [
        "http://shop:hunter2@{}/hunter2?key=hunter2",
        "http://shop:hunter2/x@{}/",
        "http://shop:hunter2#@{}/",
        "ftp://shop:hunter2@{}/",
        "http:shop:hunter2@{}/",
        "shop:hunter2@{}/",
        "{}/models?token=hunter2",
        "models.example/hunter2/",
        "https//models.example/hunter2",
        "htp://{}/hunter2",
    ],
)
def test_no_message_shows_a_secret(device, url, caplog):
    with site(NEW) as server, pytest.raises((OSError, ValueError)) as raised:
        update_device(device, url.format(server.url.removeprefix("http://")))
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text


def test_nor_does_a_url_in_the_place_of_the_folder():
    url = Path("https://models.example/a?token=hunter2")
    for change in (lambda: update_device(url, NEW), lambda: roll_back(url)):
        with pytest.raises(BundleError, match=r"models\.example/\.\.\.'"):
            change()


def test_plain_http_beyond_loopback_must_be_allowed(device, monkeypatch):
    """The site is also the proxy, so that no request leaves this machine."""

    def as_proxy(request):
        return request.reply((NEW / request.name).read_bytes())

    def away(request):
        return request.reply(status=302, Location=f"http://models.example{request.path}")

    with site(NEW, as_proxy) as proxy, site(NEW, away) as front:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for url in ("http://a:b@models.example", "HTTP://127.0.0.1.models.example", front.url):
            with pytest.raises(OSError, match=r"plain http.*--allow-http"):
                update_device(device, url)
        assert not proxy.asked
        update_device(device, "http://models.example", allow_http=True)
    assert_answers_as(device, NEW)


@pytest.mark.parametrize("start", ["right", "wrong", "too long"])
def test_a_cut_file_goes_on_from_where_it_stopped(device, start):
    data = (NEW / LAST).read_bytes()
    half = len(data) // 2
    part = {"right": data[:half], "wrong": bytes(half), "too long": data + b"more"}[start]

    def cut(request):
        return request.name == LAST and request.reply(part, Content_Length=2 * len(data))

    def ranges(request):
        if not (asked := re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", ""))):
            return False
        if not (rest := data[int(asked[1]) :]):
            return request.reply(status=416)
        served = f"bytes {asked[1]}-{len(data) - 1}/{len(data)}"
        return request.reply(rest, 206, Content_Range=served, Content_Length=len(rest))

    with site(NEW, cut) as server, pytest.raises(OSError, match="cut short"):
        update_device(device, server.url)
    with site(NEW, ranges) as server:
        fetched = update_device(device, server.url)["bytes"]
    rest = len(data) - half
    assert fetched == {"right": rest, "wrong": rest + len(data), "too long": len(data)}[start]
    assert contents(device)[LAST] == data


def test_a_busy_server_is_given_the_time_that_it_asks_for(device, monkeypatch):
    waits, asks = [], iter(["7", email.utils.formatdate(time.time() + 200, usegmt=True)])
    monkeypatch.setattr(sources, "time", SimpleNamespace(sleep=waits.append))

    def busy(request):
        return (ask := next(asks, None)) and request.reply(status=503, Retry_After=ask)

    with site(NEW, busy) as server:
        update_device(device, server.url)
        assert waits == [7, pytest.approx(200, abs=100)]
        asks = iter(["9000"])
        with pytest.raises(OSError, match=r"503.*try again in 9,000 s"):
            update_device(device, server.url)


def _zipped(request, cut=None):
    return request.reply(
        gzip.compress((NEW / request.name).read_bytes())[:cut], Content_Encoding="gzip"
    )


def test_gzip(device):
    with site(NEW, _zipped) as server:
        update_device(device, server.url)
    assert_answers_as(device, NEW)


def _stalled(request):
    request.reply(b"half", Content_Length=100)
    return not request.rfile.read()  # Until the other side gives up.


FAULTS = {
    "answers 404": lambda request: request.reply(status=404),
    "cut short": lambda request: request.reply(b"half", Content_Length=100),
    "half copied": lambda request: _zipped(request, cut=100),
    "does not match its hash": lambda request: request.reply(b"<html>Please log in</html>"),
    "redirects more than": lambda request: request.reply(status=302, Location=request.path),
    "was silent": _stalled,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_after_a_failed_transfer_only_the_rest_is_fetched(device, cause, monkeypatch):
    with (
        site(NEW, lambda request: request.name == LAST and FAULTS[cause](request)) as server,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sources, "_SILENCE_SECONDS", 1 if cause == "was silent" else 30)
        with pytest.raises(OSError, match=f"{LAST}.*{cause}"):
            update_device(device, server.url)
    assert_answers_as(device, OLD)
    with site(NEW) as server:
        update_device(device, server.url)
    assert [x.name for x in server.asked] == ["manifest.json", LAST]
    assert contents(device).keys() == {"manifest.json", *device_files(OLD, NEW)}


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nServer: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_a_server_that_drips_its_headers_or_its_body_is_given_up(device, start, monkeypatch):
    monkeypatch.setattr(sources, "_SILENCE_SECONDS", 0.5)
    with (
        site(NEW, lambda request: request.drip(start)) as server,
        pytest.raises(OSError, match="under 1,000 bytes a second"),
    ):
        update_device(device, server.url)


def test_a_page_in_the_place_of_the_manifest(device):
    with (
        site(NEW, lambda request: request.reply(b"\n<!doctype html>Not found")) as server,
        pytest.raises(BundleError, match="web page"),
    ):
        update_device(device, server.url)


@pytest.mark.parametrize("name", ["manifest.json", LAST])
def test_sizes_are_bounded(device, name, monkeypatch):
    def large(request):
        with suppress(OSError):
            body = gzip.compress(bytes(17 * 10**6), 1)
            return request.name == name and request.reply(body, Content_Encoding="gzip")
        return True

    monkeypatch.setattr(fetching, "_MAX_FILE_BYTES", 16 * 10**6)
    before = contents(device)
    with site(NEW, large) as server, pytest.raises(BundleError, match=f"at most 16 MB for {name}"):
        update_device(device, server.url)
    assert contents(device) == before


def test_a_source_that_changes_meanwhile_gives_its_latest_model(device, tmp_path):
    def publish(request):
        if request.name == LAST:
            shutil.rmtree(tmp_path / "site")
            shutil.copytree(THIRD, tmp_path / "site")

    with site(shutil.copytree(NEW, tmp_path / "site"), publish) as server:
        update_device(device, server.url)
    assert_answers_as(device, THIRD)
    assert contents(device).keys() == {"manifest.json", *device_files(OLD, THIRD)}


def test_a_download_holds_up_no_rollback_but_refuses_a_second_update(device):
    update_device(device, alike := NEW.parents[1] / "v2-onnx-weights" / "bundle")
    assert device_files(alike) & device_files(NEW)
    outcomes = []

    def meanwhile(request):
        if request.name != "manifest.json" and not outcomes:
            for change in (lambda: update_device(device, THIRD), lambda: roll_back(device)):
                try:
                    outcomes.append(change()["changed"])
                except BundleError as error:
                    outcomes.append(str(error))

    with site(NEW, meanwhile) as server:
        update_device(device, server.url)
    assert outcomes == [f"Another process is updating {device}", True]
    # The rollback deleted files that the update had counted on.
    assert_answers_as(device, NEW)
    assert contents(device).keys() == {"manifest.json", *device_files(OLD, NEW)}


def test_progress_is_shown(device, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("keras_janus.core.terminal._QUIET_SECONDS", -1)
    update_device(device, with_file(NEW, tmp_path / "source", "extra", ".bin", bytes(3_500_000)))
    assert ".bin: 0/3 MB" in capsys.readouterr().err
