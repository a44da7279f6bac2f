"""Progress bars for terminals and notebooks, and progress lines for logs."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

_DELAY_SECONDS = 1.0  # The delay before a bar first appears. It is redrawn four times as often.
_LOG_INTERVAL_SECONDS = 10.0
_DEFAULT_WIDTH = 100
_MAX_BAR_WIDTH = 30


class Progress:
    """The state of a progress bar, which any thread may update and another thread draws.

    Until the first call of `advance`, only the phase and the elapsed time are shown.
    """

    def __init__(self, phase: str = "", total: int | None = None, unit: str = "") -> None:
        self._phase, self._start_time = phase, time.monotonic()
        self._lock = threading.Lock()
        self.restart(total, unit)

    def restart(self, total: int | None, unit: str) -> None:
        self._total, self._unit, self._postfix = total, unit, ""
        self._count, self.is_counting = 0, False
        self.reset_rate()

    def set_phase(self, phase: str) -> None:
        self._phase = phase
        self.reset_rate()

    def reset_rate(self) -> None:
        """Compute the ETA only from the units that finish from now on."""
        self._initial_count, self._rate_start_time = self._count, time.monotonic()

    def advance(self, count: int = 1, postfix: str = "") -> None:
        with self._lock:
            self._count += count
            self._postfix, self.is_counting = postfix, True

    def format_line(self, width: int | None = None) -> str:
        """Return the state as text. With `width`, include a bar, and fit in that many columns."""
        now, count, total = time.monotonic(), self._count, self._total
        details = [f"{_format_duration(now - self._start_time)} elapsed"]
        fraction = min(count / total, 1.0) if total and self.is_counting else None
        seconds, n_new = now - self._rate_start_time, count - self._initial_count
        if total and fraction is not None:
            details.insert(0, f"{count:,}/{format_count(total, self._unit)}")
            if n_new and count < total:
                details.append(f"ETA {_format_duration(seconds / n_new * (total - count))}")
        elif self.is_counting:
            details.insert(0, format_count(count, self._unit))
        text = ", ".join(filter(None, [*details, self._postfix]))
        prefix = f"{self._phase}: " if fraction is None else f"{self._phase}: {fraction:4.0%} "
        if width and fraction is not None:
            prefix += _format_bar(fraction, min(width - len(prefix + text) - 3, _MAX_BAR_WIDTH))
        return (prefix + text)[:width]


_task_progress: ContextVar[Progress | None] = ContextVar("task_progress", default=None)


@contextlib.contextmanager
def show_progress(
    phase: str, total: int | None = None, unit: str = "", verbose: bool | int | None = None
) -> Iterator[Progress]:
    """Show a progress bar on a terminal or in a notebook, and progress lines on any other stderr.

    If `verbose` is None, show the bar but never the progress lines. If it is false, show nothing.
    """
    progress = Progress(phase, total, unit)
    with _display_progress(progress, verbose):
        yield progress
    if verbose and progress.is_counting and not _is_interactive():
        _write(f"{progress.format_line()}\n")


@contextlib.contextmanager
def show_task_progress(phase: str, verbose: bool | int | None = None) -> Iterator[None]:
    """Like `show_progress`, for the tasks that this thread reports with `start_tasks`.

    Inside another call of this function, the outer call decides what is shown.
    """
    if _task_progress.get():
        yield
        return
    with _display_progress(progress := Progress(phase), verbose), _task_progress.set(progress):
        yield


def start_tasks(total: int, unit: str) -> Progress:
    """Restart and return the bar of the enclosing `show_task_progress`, or an invisible bar."""
    progress = _task_progress.get() or Progress()
    progress.restart(total, unit)
    progress.advance(0)
    return progress


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


@contextlib.contextmanager
def _display_progress(progress: Progress, verbose: bool | int | None) -> Iterator[None]:
    if not (_is_interactive() if verbose is None else verbose):
        yield
        return
    stop_event = threading.Event()
    target = _draw_bar if _is_interactive() else _print_lines
    thread = threading.Thread(target=target, args=(progress, stop_event), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _draw_bar(progress: Progress, stop_event: threading.Event) -> None:
    """Redraw one line, and erase it at the end.

    The cursor stays in the first column, so that other output overwrites the bar.
    """
    length, timeout = 0, _DELAY_SECONDS
    while not stop_event.wait(timeout):
        width = _get_terminal_width() - 1
        line = progress.format_line(width)
        _write(f"\r{line.ljust(min(length, width))}\r")
        length, timeout = len(line), _DELAY_SECONDS / 4
    if length:
        _write(f"\r{' ' * length}\r")


def _print_lines(progress: Progress, stop_event: threading.Event) -> None:
    while not stop_event.wait(_LOG_INTERVAL_SECONDS):
        _write(f"{progress.format_line()}\n")


def _write(text: str) -> None:
    # A closed or missing stderr must not stop the work.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def _get_terminal_width() -> int:
    with contextlib.suppress(OSError, ValueError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or _DEFAULT_WIDTH
    return _DEFAULT_WIDTH


def _format_bar(fraction: float, width: int) -> str:
    if width < 5:
        return ""
    is_unicode = "utf" in str(getattr(sys.stderr, "encoding", "")).lower()
    return f"|{('█' if is_unicode else '#') * int(fraction * width):{width}}| "


def _format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
