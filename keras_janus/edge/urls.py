"""A receiver's URL, which may hold a token in its path, and so is never shown whole."""

import re
from urllib.parse import SplitResult, urlsplit

from keras_janus.core.http import without_secrets


def split_url(flag: str, url: str, schemes: tuple[str, ...], variable: str) -> SplitResult:
    """`variable` is where the password belongs."""
    received = f"Received: {flag} {without_secrets(url):.200}"
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        usable = all([parts.scheme in schemes, host, parts.port != 0, re.fullmatch("[!-~]+", url)])
    except ValueError:  # Its message may quote a password.
        usable = False
    if not usable:
        raise ValueError(
            f"{flag} takes a URL that starts with {' or '.join(f'{x}://' for x in schemes)} and a "
            f"host, with no password, and with %XX for a space or what is not ASCII. {received}"
        )
    if parts.password is not None:
        raise ValueError(
            f"Other users of the machine can see {flag}'s URL, so put its secret in ${variable}. "
            + received
        )
    return parts
