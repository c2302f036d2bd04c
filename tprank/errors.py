"""Every error that tprank raises on purpose. All of them pickle, and all but StartupError travel over the wire."""


class TprankError(Exception):
    """The base of tprank's errors.

    `field` names the request field at fault, if there is one. `index` is the failing item's place in a list call.
    """

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message, field)
        self.message = message
        self.field = field
        self.index: int | None = None

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message


class InvalidRequest(TprankError):
    """The request can't be served as it stands; sending it again won't help."""


class Overloaded(TprankError):
    """The server's queue is full; the same request may succeed later."""


class ServerUnavailable(TprankError):
    """No server answers, or it went away before the request was done."""


class RequestTimeout(TprankError):
    """The request's `timeout` passed before it was done."""


class Unauthorized(TprankError):
    """The server refused the client's key, or the key doesn't allow the operation."""


class StartupError(TprankError):
    """A server could not start. The message gives the failing rank's cause."""


class UsageError(TprankError):
    """An option doesn't go with its input, the model or another option. `field` is its name, with underscores."""
