"""A MkDocs hook that adds the pages made from the docstrings and from the commands' help."""

import re
import subprocess
import sys

import griffe
from mkdocs.structure.files import File

import keras_janus

# The types of what the public names return.
RETURNED = ["edge.result.Result", "core.plan.Plan"]


def on_files(files, config):
    names = [*sorted(keras_janus.__all__, key=str.lower), *RETURNED]
    python = "# Python\n\n" + "".join(f"::: keras_janus.{name}\n\n" for name in names)
    typer = [sys.executable, "-m", "typer", "keras_janus.cli.app", "utils", "docs"]
    options = ["--name", "keras-janus", "--title", "Commands"]
    commands = subprocess.check_output([*typer, *options], text=True)
    for name, content in (("python.md", python), ("commands.md", commands)):
        files.append(File.generated(config, name, content=content))
    return files


class FenceExamples(griffe.Extension):
    """Markdown would read a docstring's `>>>` as a quotation."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(
                r"(?m)^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value
            )
