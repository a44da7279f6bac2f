"""Cooperative cancellation of long calls on other threads.

Only the main thread receives KeyboardInterrupt. A long loop that may run on another thread calls
`raise_if_cancelled` between its iterations, and the code that starts the thread defines when.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar

#: The events that cancel the code that this thread is running.
_cancel_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("cancel_events", default=())


class JobCancelledError(Exception):
    """Raised in the threads of a cancelled job, to unwind them."""


def raise_if_cancelled(*events: threading.Event) -> None:
    """Raise JobCancelledError if one of `events`, or of an enclosing `cancel_on`, is set."""
    for event in events + _cancel_events.get():
        if event.is_set():
            raise JobCancelledError


@contextlib.contextmanager
def cancel_on(*events: threading.Event) -> Iterator[None]:
    """Within this context and thread, make `raise_if_cancelled` raise once any event is set."""
    token = _cancel_events.set((*_cancel_events.get(), *events))
    try:
        yield
    finally:
        _cancel_events.reset(token)


@contextlib.contextmanager
def make_cancellable[**Parameters, Result](
    function: Callable[Parameters, Result], *events: threading.Event
) -> Iterator[Callable[Parameters, Result]]:
    """Yield a wrapper of `function` for other threads to call.

    Its calls are cancelled when one of them raises, when this context exits, when the current
    thread is cancelled, or when one of `events` is set. Exit before joining the threads.
    """
    stop_event = threading.Event()
    all_events = (stop_event, *events, *_cancel_events.get())
    errors: list[BaseException] = []

    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            with cancel_on(*all_events):
                raise_if_cancelled()
                return function(*args, **kwargs)
        except BaseException as error:
            errors.append(error)
            stop_event.set()
            raise

    try:
        yield call_function
    except JobCancelledError:
        if not errors:
            raise
    else:
        return
    finally:
        stop_event.set()
    raise errors[0]  # The cause, even if the caller saw a call that it cancelled first.
