"""Runs the command line, and reads its outputs."""

import csv
import json
from pathlib import Path

import pytest

from mcan_jax import cli


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def get_exit_message(*arguments):
    """Runs a command that must fail, and returns its error message or exit code."""
    with pytest.raises(SystemExit) as exit_info:
        cli.main(arguments)
    return exit_info.value.code


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def replace_flags(command, *flags):
    """Returns `command` with `flags` added, which replace those of the same name."""
    return list({flag.partition("=")[0]: flag for flag in (*command, *flags)}.values())
