"""Run each page's snippets in order, in a directory of sample files."""

import re
import runpy
import shlex

import pytest
from distributed import Client, LocalCluster
from matplotlib import pyplot

from dtrees.cli.main import main
from tests.docs.pages import CODE_FENCE, DOCUMENTATION_PAGES, ROOT, get_page_name, read_page

DOCUMENTED_ADDRESS = "tls://head:8786"
LOOPBACK = "127.0.0.1:0"
#: Setup code that a page's snippets assume. The other pages must be self-contained.
PREAMBLES = {
    "docs/input.md": "import dtrees; model = dtrees.GradientBoostingRegressor(n_estimators=2)"
}


def iter_snippets(page):
    """Yield (language, 0-based line number, code) for each Python block and `dtrees` command."""
    text = read_page(page)
    for fence in CODE_FENCE.finditer(text):
        (language, code), line_index = fence.groups(), text.count("\n", 0, fence.start(2))
        if language == "python":
            yield language, line_index, code
        elif language in ("sh", "bash", "console"):
            for command in re.findall(r"^(?:\$ )?dtrees (.*)", code.replace("\\\n", ""), re.M):
                yield language, line_index, command


@pytest.fixture
def scheduler_address():
    with LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=LOOPBACK,
        worker_dashboard_address=LOOPBACK,
        scheduler_kwargs={"dashboard": False},
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(ROOT / "examples/sample_files.py")["main"](n_rows=300)
    pyplot.switch_backend("agg")
    namespace = {"__name__": "__main__"}
    yield namespace
    pyplot.close("all")
    for value in namespace.values():
        if isinstance(value, Client):
            value.close()


@pytest.mark.parametrize(
    "page", [page for page in DOCUMENTATION_PAGES if any(iter_snippets(page))], ids=get_page_name
)
def test_snippets_run(page, request):
    address = (
        request.getfixturevalue("scheduler_address")
        if DOCUMENTED_ADDRESS in read_page(page)
        else ""
    )
    # Fixtures are torn down in reverse order, so the clients in `namespace` close before the
    # cluster does.
    namespace = request.getfixturevalue("namespace")
    exec(PREAMBLES.get(get_page_name(page), ""), namespace)
    for language, line_index, code in iter_snippets(page):
        assert "://" not in code.replace(DOCUMENTED_ADDRESS, "").replace("s3://", ""), (
            "The URL has no local mock."
        )
        code = code.replace(DOCUMENTED_ADDRESS, address).replace("s3://", "memory://")
        if language == "python":
            exec(compile("\n" * line_index + code, page, "exec"), namespace)
        else:
            main(shlex.split(code, comments=True))
