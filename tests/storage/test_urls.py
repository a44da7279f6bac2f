import logging
import socket
import traceback

import pytest

from dtrees_storage.atomic import read_file
from dtrees_storage.urls import open_filesystem, redact_errors, redact_secrets


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://user:hunter2@host/a.csv", "http://***@host/a.csv"),
        ("https://hunter2@host:8080/a.csv", "https://***@host:8080/a.csv"),
        ("s3://KEY:hun/t@er#2?@bucket/a", "s3://***@bucket/a"),
        ("sftp://me@example.org:hun ter2@host/a", "sftp://***@host/a"),
        ("No 'https://h/a?sig=hunter2&se=1'.", "No 'https://h/a?sig=***&se=***'."),
        ("https://h/a?hunter2: 403", "https://h/a?***: 403"),
        ("https://h/a?aHVudGVyMg==", "https://h/a?***"),
        ("https://h/a#access_token=hunter2", "https://h/a#access_token=***"),
        ("bucket/a?sig=hun'ter2 failed", "bucket/a?sig=*** failed"),
        ("zip://a.csv::https://u:p@h/b.zip?k=v", "zip://a.csv::https://***@h/b.zip?k=***"),
        ("ftp://a:b@one/x and ftp://c:d@two/y", "ftp://***@one/x and ftp://***@two/y"),
        ("<Headers('Authorization': 'Bearer hunter2')>", "<Headers('Authorization': '***')>"),
    ],
)
def test_credentials_and_query_values_are_redacted(text, expected):
    assert redact_secrets(text) == expected
    assert redact_secrets(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/year=2020/part-?.parquet",
        "abfs://container@account.dfs.core.windows.net/a",
        "http://127.0.0.1:8080/user@example.org/a.csv",
        "Worker tcp://127.0.0.1:4000, owned by me@example.org",
        "zip://a.csv::s3://bucket/a@b.zip",
        "Is the column missing? Pass drop=['a'].",
    ],
)
def test_text_without_secrets_is_unchanged(text):
    assert redact_secrets(text) == text


class RequestError(Exception):
    def __init__(self, url):
        self.url = url

    def __str__(self):
        return f"403 for {self.url}"


@pytest.mark.parametrize("outer_class", [FileNotFoundError, RequestError])
def test_every_exception_in_a_chain_is_redacted(outer_class):
    url = "https://host/a?sig=hunter2"

    @redact_errors()
    def request_file():
        try:
            raise RequestError(url)
        except RequestError as cause:
            raise outer_class(url) from cause

    with pytest.raises(
        FileNotFoundError if outer_class is FileNotFoundError else OSError
    ) as exc_info:
        request_file()
    error = exc_info.value
    assert "403 for https://host/a?sig=***" in str(error.__cause__)
    assert "hunter2" not in "".join(traceback.format_exception(error)) + repr(error.__context__)


def test_each_filesystem_receives_only_its_options():
    s3_options = {"key": "dummy", "secret": "dummy"}
    endpoint = {"endpoint_url": "http://127.0.0.1:1"}
    options = s3_options | {"headers": {"a": "b"}, "client_kwargs": endpoint | {"trust_env": False}}
    http, _ = open_filesystem("http://127.0.0.1:1/a.csv", options)
    assert (http.kwargs, http.client_kwargs) == ({"headers": {"a": "b"}}, {"trust_env": False})
    s3, path = open_filesystem("s3://bucket/a", options | {"username": "ssh-user"})
    assert (s3.key, s3.kwargs, s3.client_kwargs, path) == ("dummy", {}, endpoint, "bucket/a")
    assert open_filesystem("/tmp/a", options)[0].storage_options == {}


def test_options_can_be_scoped_to_a_protocol():
    s3_options = {"key": "dummy", "secret": "dummy", "endpoint_url": "http://127.0.0.1:1"}
    options = {"s3": s3_options, "http": {"headers": {"a": "b"}}}
    assert open_filesystem("https://127.0.0.1:1/a", options)[0].kwargs == {"headers": {"a": "b"}}
    cached, _ = open_filesystem("simplecache::s3://bucket/a", options)
    assert cached.fs.storage_options == s3_options | {"use_listings_cache": False}


def test_retry_warnings_and_errors_of_an_http_read_are_redacted(caplog):
    caplog.set_level(logging.DEBUG, "fsspec")
    with socket.socket() as server:  # Bound but not listening, so connections are refused.
        server.bind(("127.0.0.1", 0))
        url = f"http://user:hunter2@127.0.0.1:{server.getsockname()[1]}/model?sig=hunter2"
        with pytest.raises(OSError, match=r"127\.0\.0\.1") as exc_info:
            read_file(url, {"retries": 1, "retry_wait": 0})
    assert "/model?sig=***" in caplog.text
    assert "hunter2" not in caplog.text + "".join(traceback.format_exception(exc_info.value))
