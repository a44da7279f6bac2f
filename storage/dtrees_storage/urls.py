"""Open fsspec URLs, and redact their credentials from error and log messages."""

import contextlib
import inspect
import logging
import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

REDACTED = "***"

# A password may contain unescaped delimiters, so the match extends to the URL's last "@".
_USERINFO_WITH_PASSWORD = re.compile(
    r"(?<=://)[^\s/:?\[]*:(?![\s:]|\d+(?:[/?'\"]|[.,:;)\]]*(?:\s|$)))(?:(?!://).)*@"
)
# HTTP(S) only: in other protocols, userinfo without a password is a user or container name.
_USERINFO_TOKEN = re.compile(r"(?i)(https?://)[^\s/?]+@")
_QUERY = re.compile(
    r"""(?:(?P<url>https?://[^\s"?]*\?)|(?<=\S)[?#](?=[\w.%\[\]-]+=))"""
    r"""(?P<query>[^\s"]+?)(?=::|"|[.,:;'`)\]}>]*(?:\s|$))""",
    re.IGNORECASE,
)
_AUTHORIZATION_HEADER = re.compile(r"(?i)('[\w-]*(?:authorization|cookie|api-?key|token)': ')[^']*")

# Loggers whose messages contain URLs: fsspec.http at WARNING level on each retry, the others at
# DEBUG level.
_FILESYSTEM_LOGGERS = ("fsspec", "fsspec.cached", "fsspec.caching", "fsspec.http", "s3fs")

# HTTPFileSystem, SFTPFileSystem and S3FileSystem forward undeclared keyword arguments to aiohttp,
# paramiko and botocore respectively, which raise TypeError for another filesystem's options.
_HTTP_REQUEST_OPTIONS = frozenset(
    {"allow_redirects", "auth", "auto_decompress", "cookies", "headers", "max_field_size"}
    | {"max_line_size", "max_redirects", "middlewares", "params", "proxy", "proxy_auth"}
    | {"proxy_headers", "raise_for_status", "read_bufsize", "server_hostname", "ssl"}
    | {"ssl_context", "skip_auto_headers", "timeout", "trace_request_ctx", "verify_ssl"}
    | {"fingerprint", "max_headers", "read_until_eof"}
)
_SSH_OPTIONS = frozenset(
    {"allow_agent", "auth_strategy", "auth_timeout", "banner_timeout", "channel_timeout"}
    | {"compress", "disabled_algorithms", "gss_auth", "gss_deleg_creds", "gss_host", "gss_kex"}
    | {"gss_trust_dns", "host_key_policy", "key_filename", "known_hosts", "look_for_keys"}
    | {"passphrase", "password", "pkey", "port", "sock", "temppath", "timeout"}
    | {"transport_factory", "username"}
)


def redact_secrets(text: str) -> str:
    """Replace URL credentials, query values and authentication header values with `REDACTED`."""
    text = _USERINFO_WITH_PASSWORD.sub(f"{REDACTED}@", text)
    text = _USERINFO_TOKEN.sub(rf"\1{REDACTED}@", text)
    text = _AUTHORIZATION_HEADER.sub(rf"\1{REDACTED}", text)
    return _QUERY.sub(_redact_query, text)


@contextlib.contextmanager
def redact_errors() -> Iterator[None]:
    """Apply `redact_secrets` to any exception and its chain. Also usable as a decorator."""
    try:
        yield
    except Exception as error:
        redacted = _redact_exception(error, {})
        if redacted is error:
            raise
        context = redacted.__context__
        try:
            raise redacted
        finally:
            redacted.__context__ = context  # `raise` set it to the unredacted `error`.


def open_filesystem(
    url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> tuple[AbstractFileSystem, str]:
    """Return the fsspec filesystem of `url`, with no cached listing, and the path within it.

    An entry of `storage_options` such as `"s3": {...}` applies to that protocol only. The other
    entries apply to the outermost filesystem of `url`, except options that only another filesystem
    class accepts, which are dropped.
    """
    # Imported lazily: fsspec is slow to import, and some importers never open a filesystem.
    import fsspec

    url, known_protocols = os.fspath(url), {*fsspec.available_protocols(), *fsspec.registry}
    options = dict(storage_options or {})
    scoped_options = {
        name: options.pop(name)
        for name, value in list(options.items())
        if name in known_protocols and isinstance(value, Mapping)
    }
    options_by_protocol: dict[str, dict[str, Any]] = {}
    with redact_errors():
        for index, url_segment in enumerate(url.split("::")):
            protocol = url_segment.partition("://")[0]
            if "://" not in url_segment and not ("::" in url and url_segment in known_protocols):
                protocol = "file"
            filesystem_class = fsspec.get_filesystem_class(protocol)
            protocol_options = _select_options(filesystem_class, options) if index == 0 else {}
            aliases = filesystem_class.protocol
            for alias in [*([aliases] if isinstance(aliases, str) else aliases), protocol]:
                protocol_options |= scoped_options.get(alias, {})
            if _has_listing_cache(filesystem_class, protocol):
                protocol_options["use_listings_cache"] = False
            options_by_protocol.setdefault(protocol, protocol_options)
        filesystem, path = fsspec.url_to_fs(url, **options_by_protocol)
        filesystem.invalidate_cache()
    return filesystem, path


def _has_listing_cache(filesystem_class: type[AbstractFileSystem], protocol: str) -> bool:
    """Return whether to pass `use_listings_cache`, which SSH and some archive classes reject."""
    is_async_non_ssh = filesystem_class.async_impl and protocol not in ("sftp", "ssh")
    return is_async_non_ssh or protocol in ("ftp", "dbfs")


def _select_options(
    filesystem_class: type[AbstractFileSystem], options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `options` without the entries that only another filesystem class accepts."""
    if not options:
        return {}
    constructor_parameters = set(inspect.signature(filesystem_class.__init__).parameters)
    constructor_parameters |= {"skip_instance_cache"}
    match filesystem_class.__name__:
        case "LocalFileSystem":
            accepted_names = constructor_parameters
        case "SFTPFileSystem":
            accepted_names = (constructor_parameters | _SSH_OPTIONS) - {"skip_instance_cache"}
        case "HTTPFileSystem":
            accepted_names = constructor_parameters | _HTTP_REQUEST_OPTIONS
            options = _select_client_options(options, is_http=True)
        case "S3FileSystem":  # Unknown names are kept, so that s3fs rejects a misspelled name.
            if options.keys() & {"key", "secret", "profile", "anon"}:
                # s3fs accepts username and password as aliases of key and secret. If S3
                # credentials are given, username and password are meant for SSH.
                constructor_parameters -= {"username", "password"}
            accepted_names = options.keys() - (
                (_HTTP_REQUEST_OPTIONS | _SSH_OPTIONS) - constructor_parameters
            )
            options = _select_client_options(options, is_http=False)
        case _:
            accepted_names = set(options)
    return {name: value for name, value in options.items() if name in accepted_names}


def _select_client_options(options: Mapping[str, Any], *, is_http: bool) -> Mapping[str, Any]:
    """Keep only the `client_kwargs` that aiohttp accepts if `is_http`, otherwise only the rest."""
    if not options.get("client_kwargs"):
        return options
    import aiohttp  # A dependency of both HTTPFileSystem and S3FileSystem.

    aiohttp_parameters = inspect.signature(aiohttp.ClientSession.__init__).parameters
    items = options["client_kwargs"].items()
    client_kwargs = {
        name: value for name, value in items if (name in aiohttp_parameters) == is_http
    }
    return {**options, "client_kwargs": client_kwargs}


def _redact_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact_secrets(record.getMessage()), ()
    if record.exc_info:
        traceback = logging.Formatter().formatException(record.exc_info)
        record.exc_text, record.exc_info = redact_secrets(traceback), None
    return True


# Install the log filters at import time, because a worker unpickles filesystems without calling
# `open_filesystem`.
for _logger_name in (*_FILESYSTEM_LOGGERS, "dtrees"):
    logging.getLogger(_logger_name).addFilter(_redact_log_record)


def _redact_query(match: re.Match[str]) -> str:
    parameters = []
    for parameter in match["query"].split("&"):
        name, _, value = parameter.partition("=")
        # A parameter without a value may be a token, with or without base64 padding.
        parameters.append(f"{name}={REDACTED}" if value.strip("=") else REDACTED)
    return match[0].removesuffix(match["query"]) + "&".join(parameters)


def _redact_exception(error: BaseException, visited: dict[int, BaseException]) -> BaseException:
    """Redact `error` and its chain in place, and return `error`.

    If `str(error)` or `repr(error)` still contains a secret, return a redacted built-in exception
    instead. `visited` maps the id of each exception already processed to its result.
    """
    if id(error) in visited:
        return visited[id(error)]
    for name in ("args", "filename", "filename2", "strerror", "__notes__"):
        value = getattr(error, name, None)
        if isinstance(value, str | tuple | list) and _contains_secret(repr(value)):
            with contextlib.suppress(AttributeError):
                setattr(error, name, _redact_value(value))
    redacted = error
    if _contains_secret(str(error)) or _contains_secret(repr(error)):
        builtin_class: Any = next(
            cls for cls in type(error).__mro__ if cls.__module__ == "builtins"
        )
        builtin_class = (
            OSError
            if builtin_class is Exception or issubclass(builtin_class, UnicodeError)
            else builtin_class
        )
        redacted = builtin_class(f"{type(error).__name__}: {redact_secrets(str(error))}")
        redacted.__traceback__ = error.__traceback__
    visited[id(error)] = redacted
    cause, context, suppress_context = (
        error.__cause__,
        error.__context__,
        error.__suppress_context__,
    )
    redacted.__cause__ = None if cause is None else _redact_exception(cause, visited)
    redacted.__context__ = None if context is None else _redact_exception(context, visited)
    redacted.__suppress_context__ = suppress_context
    return redacted


def _redact_value(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_redact_value, value))
    return redact_secrets(value) if isinstance(value, str) else value


def _contains_secret(text: str) -> bool:
    return redact_secrets(text) != text
