from types import SimpleNamespace

import pytest

from dtrees_storage import progress as progress_module
from dtrees_storage.progress import Progress, show_task_progress, start_tasks


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(progress_module, "time", clock)
    return clock


def test_eta_excludes_earlier_phases_and_restored_rounds(clock):
    progress = Progress("checking rows", 100, "round")
    clock.seconds = 60
    assert progress.format_line(80) == "checking rows: 1:00 elapsed"
    progress.set_phase("boosting")
    progress.advance(40)
    progress.reset_rate()
    clock.seconds = 80
    progress.advance(10, "rmse=2")
    expected = "boosting:  50% 50/100 rounds, 1:20 elapsed, ETA 1:40, rmse=2"
    assert progress.format_line() == expected
    assert len(progress.format_line(79)) == 79
    assert progress.format_line(79).count("|") == 2
    assert progress.format_line(20) == expected[:20]


def test_count_without_a_total_has_no_bar(clock):
    progress = Progress("boosting", None, "round")
    clock.seconds = 3700
    progress.advance(1041)
    assert progress.format_line(80) == "boosting: 1,041 rounds, 1:01:40 elapsed"


def test_tasks_use_the_outermost_bar(clock):
    with show_task_progress("predicting", False), show_task_progress("reading", True):
        progress = start_tasks(4, "task")
    clock.seconds = 5
    progress.advance()
    assert progress.format_line() == "predicting:  25% 1/4 tasks, 0:05 elapsed, ETA 0:15"
