"""When two spellings name one class."""

import re
import unicodedata


def plain_name(name: str) -> str:
    return " ".join(re.sub(r"[_-]", " ", unicodedata.normalize("NFKC", name)).casefold().split())
