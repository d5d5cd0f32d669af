"""How the command line is parsed, and how tables are laid out."""

import subprocess
import sys
from pathlib import Path

import pytest
from cyclopts import CycloptsError

from keras_janus.cli.app import app
from keras_janus.cli.common import print_table

COMMANDS = [name for name in app if not name.startswith("-")]


def parsed(line):
    return app.parse_args(line.split())[1].arguments


@pytest.mark.parametrize("name", COMMANDS)
def test_each_argument_has_help_and_no_automatic_twin(name):
    arguments = app[name].assemble_argument_collection(
        default_parameter=app.default_parameter, parse_docstring=True
    )
    shown = [x for x in arguments if x.show]
    assert [x.name for x in shown if not x.parameter.help] == []
    twins = {flag for x in shown for flag in x.names if flag.startswith(("--no-", "--empty-"))}
    assert twins <= {"--no-images", "--no-live", "--no-auth"}
    positional = [x for x in shown if not x.name.startswith("--")]
    assert [x.name for x in positional if x.parameter.allow_leading_hyphen] == []


def test_values_are_taken_as_typed():
    assert parsed("watch b - --no-live --ignore none --ignore [1]")["source"] == "-"
    assert parsed("watch b 0 --ignore none --ignore [1]")["of_events"].ignore == ["none", "[1]"]
    assert parsed("teach b --label -x")["label"] == "-x"
    assert parsed("evaluate b --images i --label-column none")["label_column"] == "none"
    assert parsed("evaluate b --images i --cost 1 --cost 0.5")["cost"] == [1, 0.5]
    found = parsed("classify b x --alpha 1 y --alpha -1 --no-images -- -z")
    assert found["inputs"] == (Path("x"), Path("y"), Path("-z"))
    assert (found["options"].alpha, found["options"].allow_images) == (-1, False)


@pytest.mark.parametrize(
    "line",
    [
        "classify b",
        "classify b x --jsno",
        "classify b x --point 1.5",
        "classify b x --threads 0",
        "serve",
        "serve b --port 70000",
        "export m --quantize null",
        "simulate b --mbps 5",
        "simulate b --deadline-ms 5 --skip-unreadable",
        "info --bundle b",
    ],
)
def test_a_mistake_is_refused_before_any_work(line):
    with pytest.raises(CycloptsError):
        parsed(line)


def test_the_help_imports_no_command():
    code = (
        "import sys; from keras_janus.cli.app import app; app(['--help']); "
        "sys.exit(bool({'numpy', 'keras', 'keras_janus.api'} & sys.modules.keys()))"
    )
    text = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert [name for name in COMMANDS if f" {name} " not in text] == []


def test_info_loads_no_runtime_and_no_server():
    bundle = Path(__file__).parents[1] / "data" / "formats" / "v1" / "bundle"
    code = (
        "import sys; from keras_janus.cli.app import app; app(['info', sys.argv[1]]); "
        "sys.exit(bool({'ai_edge_litert', 'keras', 'starlette'} & sys.modules.keys()))"
    )
    assert "Model:" in subprocess.check_output([sys.executable, "-c", code, bundle], text=True)


def test_a_wide_table_goes_on_below_with_every_cell(capsys):
    headings = ["Model", *(f"heading-{n}" for n in range(12))]
    row = ["exported", *(f"{n}-{'x' * 15}" for n in range(12))]
    print_table(headings, [row])
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 100
    tables = [[line.split() for line in part.splitlines()] for part in text.split("\n\n")]
    assert {(top[0], cells[0]) for top, cells in tables} == {("Model", "exported")}
    found = [pair for top, cells in tables for pair in zip(top[1:], cells[1:], strict=True)]
    assert found == list(zip(headings[1:], row[1:], strict=True))
