"""Events of a job, such as log messages, and their delivery to the user's process.

`emit_event` calls the observer of the current thread. On the scheduler, that observer sends each
event to the client, which emits it again. Events and the listener's messages stay in order.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


class Event:
    """The base class of events. Instances must be picklable."""


@dataclass(frozen=True)
class LogMessage(Event):
    """A message for the `dtrees` logger of the user's process."""

    level: int
    text: str


def log_event(event: Event) -> None:
    """Log `event` in this process if it is a `LogMessage`. This is the default observer."""
    if isinstance(event, LogMessage):
        logging.getLogger("dtrees").log(event.level, "%s", event.text)


_observer: ContextVar[Callable[[Event], object]] = ContextVar("observer", default=log_event)


def emit_event(event: Event) -> None:
    _observer.get()(event)


@contextlib.contextmanager
def observe_events(observer: Callable[[Event], object]) -> Iterator[None]:
    """Pass this thread's events to `observer`, instead of the current observer."""
    with _observer.set(observer):
        yield


class _EventLogger(logging.LoggerAdapter[logging.Logger]):
    """Emits messages of every level, because only the user's process has the logging settings."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        emit_event(LogMessage(level, str(msg) % args if args else str(msg)))


#: The logger for code that runs on the driver's thread.
logger = _EventLogger(logging.getLogger("dtrees"))
