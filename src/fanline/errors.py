"""What a handler raises to steer an outcome, and what fanline raises to its users."""

from collections.abc import Iterable, Mapping

from fanline.durations import Duration, to_milliseconds


class Permanent(Exception):
    """Trying again cannot help, so the event becomes a dead letter at once."""


class RetryAfter(Exception):
    """Try again no sooner than this. It spends no attempt, and waits for 24 hours at most."""

    milliseconds = 0  # For a subclass that has an __init__ of its own.

    def __init__(self, seconds: Duration) -> None:
        self.milliseconds = to_milliseconds(seconds)
        self.seconds = self.milliseconds / 1000
        super().__init__(f"asked to wait {self.seconds:g} s")


class Unavailable(Exception):
    """Something that the handler needs is down. The event waits and spends no attempt.

    Without `destination` all of its events may be affected, which feeds the handler's breaker.
    With it, only this event waits: one customer's webhook must not stop everybody's.
    """

    # For a subclass that has an __init__ of its own.
    destination: str | None = None
    retry_after_ms = 0

    def __init__(
        self,
        message: object = "",
        *,
        destination: str | None = None,
        retry_after: Duration = 0,
    ) -> None:
        super().__init__(message)
        self.destination = destination
        self.retry_after_ms = to_milliseconds(retry_after)


class SomeFailed(Exception):
    """From an external handler of batches: these events failed, and the others are done.

    errors: by event id. Each counts as if the handler had raised it for that event alone.
    results: by event id, for `then`.
    """

    def __init__(
        self, errors: Mapping[str, BaseException], results: Mapping[str, object] | None = None
    ) -> None:
        if not isinstance(errors, Mapping) or not all(
            isinstance(error, BaseException) for error in errors.values()
        ):
            raise TypeError("SomeFailed takes a dict of errors by event id.")
        super().__init__(f"{len(errors)} of the batch's events failed")
        self.errors = {str(event_id): error for event_id, error in errors.items()}
        self.results = results

    def flaw_for(self, event_ids: Iterable[str]) -> Exception | None:
        """An id that is mistyped must not make its event count as done."""
        if unknown := self.errors.keys() - event_ids:
            return ValueError(
                f"SomeFailed names {next(iter(unknown))!r:.140}, which is not in the batch. Key "
                "its errors by `event.event_id`."
            )
        return None


class TimeLimitExceeded(TimeoutError):
    """A handler ran past its `timeout`."""


class NotNow(Exception):
    """The worker cannot run the event yet, through no fault of the event or its handler."""


class Crashed(Exception):
    """The event has killed several processes."""


class IdReused(Exception):
    """The consumer has handled an event of another type under this id."""


class FanlineError(Exception):
    """A failure whose message names the cause and the remedy, so it needs no traceback."""


class UsageError(FanlineError, ValueError):
    """A wrong call or setting. The CLI exits with 2."""


class ServerAway(FanlineError):
    """One of fanline's own servers cannot be reached. Long-running processes wait it out."""


def connection_remedy(cause: object, setting: str) -> str:
    """For a connection that failed. The clients share no error class, but do share the word."""
    if "certificate" in str(cause):
        return f"Check FANLINE_CA_FILE, and that the certificate names the host in {setting}."
    return f"Check {setting}, or for the embedded servers run `fanline embedded start`."
