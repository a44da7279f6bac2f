"""The entry point of the `dtrees` command, and its error reporting.

Python arguments that an error message recommends are rewritten as command-line options.
"""

import ast
import atexit
import contextlib
import gc
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

import dtrees
from dtrees.cli import interrupts
from dtrees.cli.commands import drift, evaluate, explain, export, info, ingest, predict, verify
from dtrees.cli.compile import compile_kernels
from dtrees.cli.dataset_changes import append, compact, delete
from dtrees.cli.train import train
from dtrees_storage.urls import redact_errors, redact_secrets

_FLAGS_BY_ARGUMENT = {
    "column_names": "--column-name",
    "column_types": "--column-type",
    "date_format": "--date-format",
    "decimal": "--decimal",
    "delimiter": "--delimiter",
    "delta_version": "--delta-version",
    "drop": "--drop",
    "encoding": "--encoding",
    "filters": "--where",
    "format": "--input-format",
    "header": "--header",
    "memory_budget": "--memory-budget",
    "missing_values": "--missing-value",
    "overwrite": "--overwrite",
    "parts": "--parts",
    "skip_rows": "--skip-rows",
    "thousands": "--thousands",
}
#: Maps a phrase in the library's error messages to its command-line equivalent.
_CLI_PHRASES = {
    "=[...]": "=",
    "with ingest()": "with dtrees ingest",
    "Open it with open_dataset()": "Use it as it is",
    "base_margin as the name of a column or as a value for each row": "--base-margin COLUMN",
    "base_margin=0": "--no-base-margin",
    "Pass eval_set": "Pass --eval-set",
    "needs group:": "needs --group:",
    "need group:": "need --group:",
    "use a classifier": "pass --task classification",
    "No row matches filters": "No row matches the filter",
    "not match replace": "not match --replace",
    "Widen replace": "Widen --replace",
    "but replace matches": "but --replace matches",
    "call delete with": "run dtrees delete with",
}
#: Regular expressions for a Python string, a Python literal, and `argument=literal` in a message.
_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_LITERAL = rf"{_STRING}|\d+|True|False|\[{_STRING}(?:, {_STRING})*\]|\{{{_STRING}: {_STRING}\}}"
_ARGUMENT_PATTERN = re.compile(rf"(?<= )({'|'.join(_FLAGS_BY_ARGUMENT)})=({_LITERAL}|(?=[ .,;]|$))")


@click.group(
    commands=[
        *(ingest, append, delete, compact, info, verify),
        *(train, predict, evaluate, drift, explain, export, compile_kernels),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(dtrees.__version__)
def commands() -> None:
    """Decision trees, random forests and gradient boosting for data larger than memory.

    \b
      dtrees train data.csv --target y --out m.dtrees
      dtrees predict m.dtrees new.csv --out scores.csv

    DATA is one or more files, directories, globs or URLs, or a dataset.
    """  # noqa: D301 (Click needs the backspace character.)


def main(arguments: Sequence[str] | None = None) -> None:
    atexit.register(gc.freeze)  # Skips about 0.5 s of garbage collection at exit.
    try:
        _run_command(arguments)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except click.Abort:
        _exit_with_error("Interrupted.", interrupts.EXIT_CODE)
    except (ValueError, OSError, ImportError, MemoryError) as error:
        _exit_with_error(_describe_error(error), 1)
    except Exception:
        with redact_errors():  # Remove credentials from the traceback.
            raise


def _run_command(arguments: Sequence[str] | None) -> None:
    try:
        if arguments is None:  # Otherwise the process belongs to a Python caller.
            interrupts.install_handler()
        commands.main(arguments, "dtrees", standalone_mode=False)
    finally:
        interrupts.exit_if_interrupted()


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return translate_to_flags(str(error) or type(error).__name__)


def _exit_with_error(message: str, exit_code: int) -> NoReturn:
    line = " ".join(part.strip() for part in redact_secrets(message).splitlines())
    click.echo(f"error: {line if line.isprintable() else repr(line)}", err=True)
    sys.exit(exit_code)


def translate_to_flags(message: str) -> str:
    """Rewrite the Python arguments in `message` as command-line options."""
    for python_phrase, cli_phrase in _CLI_PHRASES.items():
        message = message.replace(python_phrase, cli_phrase)
    return _ARGUMENT_PATTERN.sub(_translate_argument, message)


def _translate_argument(match: re.Match[str]) -> str:
    flag, value = _FLAGS_BY_ARGUMENT[match[1]], match[2]
    # Leave the match unchanged if its value is not a valid literal: it may be user data that only
    # resembles an argument.
    with contextlib.suppress(ValueError, SyntaxError):
        return _format_flag(flag, ast.literal_eval(value or "True"))
    return match[0]


def _format_flag(flag: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag if value else f"--no-{flag[2:]}"
    if isinstance(value, dict):
        value = [f"{name}={column_type}" for name, column_type in value.items()]
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(item))}" for item in values)
