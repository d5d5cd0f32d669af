"""Why a message is refused."""


class WireError(ValueError):
    """A message that cannot be used. `status` is the HTTP status that says so."""

    status = 400


class UnknownModelError(WireError):
    """A name or a version that this server lacks."""

    status = 404


class MismatchError(WireError):
    """The sender has another model."""

    status = 409


class TooLargeError(WireError):
    """A size past a stated limit."""

    status = 413


class OverloadedError(WireError):
    """The queue is full, or the server is closing."""

    status = 503


class ExpiredError(WireError):
    """The request's deadline passed before its turn came."""

    status = 504
