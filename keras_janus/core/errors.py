"""Why a message is refused."""


class WireError(ValueError):
    """A message that cannot be used. `status` is the HTTP status that says so."""

    status = 400


class MismatchError(WireError):
    """The sender has another model."""

    status = 409


class TooLargeError(WireError):
    """A size past a stated limit."""

    status = 413
