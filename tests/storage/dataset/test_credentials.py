import pickle
import traceback
from multiprocessing.reduction import ForkingPickler

import pytest
from joblib.externals.loky.backend import reduction

from dtrees import DecisionTreeRegressor, GradientBoostingRegressor, ingest, load, open_dataset
from dtrees_storage.atomic import write_atomically
from tests.storage.dataset.tables import make_events

SECRET_OPTIONS = {"client_kwargs": {"aws_secret_access_key": "hunter2"}}


@pytest.mark.parametrize("dumps", [reduction.dumps, ForkingPickler.dumps])
def test_joblib_and_multiprocessing_workers_receive_credentials(tmp_path, monkeypatch, dumps):
    message = dumps(ingest(make_events(10), f"memory://{tmp_path}", storage_options=SECRET_OPTIONS))
    # An empty registry simulates a new process.
    monkeypatch.setattr("dtrees_storage.dataset.roots._options_registry", {})
    dataset = pickle.loads(message)
    assert dataset.to_arrow() == make_events(10)
    assert b"hunter2" not in pickle.dumps(dataset)


@pytest.mark.parametrize(
    ("prefix", "options"),
    [
        ("memory://", {"profile": "research", "anon": False, "endpoint_url": "http://127.0.0.1:1"}),
        ("", SECRET_OPTIONS),
        ("", {"endpoint_url": "http://user:hunter2@127.0.0.1:1"}),
    ],
)
def test_a_dataset_that_needs_no_secret_works_after_unpickling(
    tmp_path, monkeypatch, prefix, options
):
    data = pickle.dumps(ingest(make_events(10), f"{prefix}{tmp_path}", storage_options=options))
    assert b"hunter2" not in data
    monkeypatch.setattr("dtrees_storage.dataset.roots._options_registry", {})
    assert pickle.loads(data).append(make_events(10, 10)).to_arrow() == make_events(20)


@pytest.mark.parametrize("template", ["memory://user:hunter2@{}", "memory://{}?sig=hunter2"])
def test_errors_contain_no_url_credentials(tmp_path, template):
    table, url = make_events().select(["id", "amount"]), template.format(tmp_path.name)
    model = DecisionTreeRegressor(max_depth=1).fit(table, "id")
    write_atomically(url, b"not a model")
    for operation in [
        lambda: load(url),
        lambda: open_dataset(url),
        lambda: ingest(table, [[url]]),
        lambda: model.predict_to(table, f"{url}.unknown"),
        lambda: GradientBoostingRegressor(n_estimators=1).fit(table, "id", checkpoint=url),
        lambda: DecisionTreeRegressor(scratch=url).fit(table, "id"),
    ]:
        with pytest.raises(ValueError, match=r"\*\*\*|storage_options") as exc_info:
            operation()
        assert "hunter2" not in "".join(traceback.format_exception(exc_info.value))
