"""Small files as people save them, each with its right value in `expected.json`."""

import json
from pathlib import Path

import pytest

CASES = Path(__file__).parents[1] / "data" / "cases"


def each_case(kind):
    cases = [c for c in json.loads((CASES / "expected.json").read_text()) if c["kind"] == kind]
    return pytest.mark.parametrize("case", cases, ids=lambda case: Path(case["file"]).name)


def names_the_cause(error, case):
    """Whether the message has one of the case's words, apart from the file's own name."""
    message = str(error).replace(str(CASES / case["file"]), "").lower()
    return any(word in message for word in case["cause_words"])
