"""Labels and file names reach a terminal as inert text, whichever command shows them."""

import json
import shutil
import unicodedata

import pytest

from keras_janus.core.terminal import printable
from tests.datasets.cases import CASES
from tests.server.support import RELEASED, altered_bundle

ODD, SHOWN = "a\x1b[2J\n\x9b\u202e猫", r"a\x1b[2J\n\x9b\u202e猫"


@pytest.fixture(scope="module")
def home(tmp_path_factory, photo):
    """A folder with an odd name, which holds inputs and a bundle with odd labels."""
    home = tmp_path_factory.mktemp("terminal") / ODD
    altered_bundle(RELEASED / "bundle", home / "bundle", labels=tuple(ODD + n for n in "123"))
    shutil.copy(photo, home / "good.png")
    shutil.copy(CASES / "videos" / "joined.ts", home / "film.ts")
    (home / "empty.png").touch()
    (home / "trace.csv").write_text("s,mbps\n0,5\n1,9\n")
    return home


def test_only_active_characters_are_escaped():
    assert printable(ODD) == SHOWN
    assert printable("C:\\new é 👩\u200d🔬 \udcff") == "C:\\new é 👩\u200d🔬 \\udcff"
    for code in range(0x3000):
        shown = printable(chr(code))
        assert len(f"a{shown}b".splitlines()) == 1
        assert "Cc" not in map(unicodedata.category, shown)


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("info {}/bundle", 0),
        ("info {}", 1),
        ("classify {}/bundle {}", 1),
        ("watch {}/bundle {}/film.ts --fps 1", 0),
        ("export {}/bundle --device-out {}/device", 0),
        ("evaluate {}/bundle --images {} --cost 1 --predictions {}/out.csv", 0),
        ("simulate {}/bundle --trace {}/trace.csv --deadline-ms 50 --frames 2 --latency-only", 0),
    ],
)
def test_commands(cli, home, command, status):
    done = cli(*(part.format(home) for part in command.split()), status=status)
    output = done.stdout + done.stderr
    assert not set(output) & set("\x1b\x9b\u202e")
    assert SHOWN in output


def test_a_surplus_argument(cli, home):
    assert not set(cli("info", home, home, status=2).stderr) & set("\x1b\x9b")


def test_json_keeps_the_text_and_escapes_it(cli, home):
    (line,) = cli("classify", home / "bundle", home / "good.png", "--json").stdout.splitlines()
    assert line.isascii()
    assert json.loads(line)["label"].startswith(ODD)
