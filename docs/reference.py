"""A MkDocs hook that adds the pages made from the docstrings and from the commands' help."""

import re

import griffe
from mkdocs.structure.files import File

import keras_janus
from keras_janus.cli.app import app

# Types that users get from the public names, and never import.
RETURNED = ["core.plan.Plan"]


def on_files(files, config):
    names = [*sorted(keras_janus.__all__, key=str.lower), *RETURNED]
    python = "# Python\n\n" + "".join(f"::: keras_janus.{name}\n\n" for name in names)
    commands = re.sub(r"\A# .*", "# Commands", app.generate_docs())
    for name, content in (("python.md", python), ("commands.md", commands)):
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown, **_):
    """The site lacks the rest of the repository, so a link that leaves `docs/` becomes its path."""
    return re.sub(r"\[([^]]*)]\(\.\./([^)]*)\)", _as_path, markdown)


def _as_path(link):
    text, path = link.groups()
    return f"`{path}`" if text.strip("`") in path else f"{text} (`{path}`)"


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        # A class that a function makes has its docstring only at run time.
        if obj.is_attribute and obj.name in keras_janus.__all__ and not obj.docstring:
            text = getattr(keras_janus, obj.name).__doc__
            obj.docstring = griffe.Docstring(text, parent=obj, parser="google")
        if obj.docstring:  # Markdown would read `>>>` as a quotation.
            example, fenced = r"(?m)^( *)>>> .*(?:\n.+)*", r"\1```pycon\n\g<0>\n\1```"
            obj.docstring.value = re.sub(example, fenced, obj.docstring.value)
