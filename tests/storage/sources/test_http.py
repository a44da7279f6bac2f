import gc
import gzip
import hashlib
import http.server
import io
import logging
import pickle
import re
import threading
import traceback

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dtrees
from dtrees_storage.sources.discovery import open_source
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.remote import SourceChangedError
from tests.storage.sources.helpers import read_source

NUMBERS = list(range(1000))
CSV = "".join(f"{line}\n" for line in ["n", *NUMBERS]).encode()
SERVER_FEATURES = [
    {"range", "length", "etag"},
    {"range", "length"},
    {"length", "etag"},
    {"range", "length", "etag", "empty HEAD"},
    set(),
]


class FileRequestHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.request_paths.append(self.path)
        body = server.files.get(self.path.partition("?")[0])
        if body is None or server.error_status:
            self.send_error(server.error_status or 404)
            return
        headers = {"ETag": hashlib.sha256(body).hexdigest()} if "etag" in server.features else {}
        range_match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if range_match and "range" in server.features:
            headers["Content-Range"] = f"bytes {range_match[1]}-{range_match[2]}/{len(body)}"
            body = body[int(range_match[1]) : int(range_match[2]) + 1]
        if "length" in server.features:
            is_empty = self.command == "HEAD" and "empty HEAD" in server.features
            headers["Content-Length"] = 0 if is_empty else len(body)
        self.send_response(206 if "Content-Range" in headers else 200)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), FileRequestHandler) as server:
        server.files, server.features = {"/a.csv": CSV}, SERVER_FEATURES[0]
        server.request_paths, server.error_status = [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("features", SERVER_FEATURES, ids=lambda names: ",".join(sorted(names)))
def test_files_are_read_with_any_server_features(server, set_partition_bytes, features):
    parquet = io.BytesIO()
    pq.write_table(pa.table({"n": NUMBERS}), parquet, 400)
    server.features = features
    server.files |= {"/b.parquet": parquet.getvalue(), "/c.csv.gz": gzip.compress(CSV), "/d": b""}
    set_partition_bytes(2000)
    urls = [f"{server.url}{path}?Signature=a.b" for path in server.files]
    assert read_source(urls)["n"].to_pylist() == NUMBERS * 3


def test_glob_reads_the_files_of_an_index_page(server):
    server.files = {"/d/a.csv": CSV, "/d/": b'<a href="a.csv">a</a>'}
    assert read_source(f"{server.url}/d/*.csv")["n"].to_pylist() == NUMBERS


def test_signed_query_is_sent_unchanged(server):
    path = "/a.csv?Credential=a%2Fb%3Ac&Signature=x%2By%3D~"
    read_source(server.url + path)
    assert set(server.request_paths) == {path}


@pytest.mark.parametrize("features", [SERVER_FEATURES[0], SERVER_FEATURES[1], set()])
def test_unpickled_source_rejects_changed_content_of_the_same_size(server, features):
    server.features = features
    source = pickle.loads(pickle.dumps(open_source(f"{server.url}/a.csv")))
    server.files["/a.csv"] = CSV.replace(b"1", b"2")
    with pytest.raises(SourceChangedError):
        next(source.partitions[0].iter_batches(source.schema, 999))


def test_download_is_deleted_when_its_source_is_garbage_collected(server, tmp_path, monkeypatch):
    monkeypatch.setenv("DTREES_SCRATCH", str(tmp_path))
    server.features = set()
    gc.collect()
    source = open_source(f"{server.url}/a.csv")
    assert CSV in [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    del source
    gc.collect()
    assert CSV not in [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]


def test_s3_storage_options_are_ignored_for_an_http_url(server):
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": server.url}
    assert read_source(f"{server.url}/a.csv", storage_options=options)["n"].to_pylist() == NUMBERS


def add_secrets(url):
    return url.replace("//", "//user:hunter2@") + "?Signature=hunter2"


def format_exception_chain(error):
    """Format `error` and its causes and contexts. Error trackers record suppressed contexts."""
    if error is None:
        return ""
    chain = format_exception_chain(error.__cause__) + format_exception_chain(error.__context__)
    return repr(error) + "".join(traceback.format_exception_only(error)) + chain


@pytest.mark.parametrize("content", [None, b"", b"n\n1\n2,3\n", b"other\n1\n", b"n\nx\n"])
def test_errors_contain_no_secret(server, content):
    server.files["/b.csv"] = content
    paths = ["/b.csv"] if content == b"" else ["/a.csv", "/b.csv"]
    with pytest.raises((OSError, ValueError), match=r"b\.csv") as exc_info:
        read_source([add_secrets(server.url + path) for path in paths])
    assert "hunter2" not in format_exception_chain(exc_info.value)


@pytest.mark.parametrize("status", [403, 503])
def test_errors_and_logs_of_failed_requests_contain_no_secret(server, caplog, status):
    caplog.set_level(logging.DEBUG)
    options = ReadOptions(storage_options={"retry_wait": 0})
    source = open_source(add_secrets(f"{server.url}/a.csv"), options)
    server.error_status = status
    with pytest.raises(OSError, match=r"a\.csv") as exc_info:
        next(source.partitions[0].iter_batches(source.schema, 999))
    assert "a.csv" in caplog.text
    assert "hunter2" not in format_exception_chain(exc_info.value) + caplog.text


def test_names_and_stored_files_contain_no_secret(server, tmp_path):
    url = add_secrets(f"{server.url}/a.csv")
    source = open_source(url, ReadOptions(storage_options={"headers": {"X-Key": "hunter2"}}))
    assert "a.csv" in source.partitions[0].name
    assert "hunter2" not in source.partitions[0].name + repr(source)
    assert dtrees.ingest(url, tmp_path).n_rows == len(NUMBERS)
    assert not any(
        b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()
    )


def test_hive_keys_are_taken_from_the_path_of_a_url(server):
    server.files["/run=3/table/day%3D5/city=a%252Fb/0.csv"] = b"n\n1\n"
    url = f"{server.url}/run=3/table/day%3D5/city=a%252Fb/0.csv?signature=a/b=c/d"
    assert read_source(url).to_pydict() == {"n": [1], "day": [5], "city": ["a/b"]}
