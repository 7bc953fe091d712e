"""Resolves the inputs of `compare` to named methods and their evaluation directories."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lesion_io.errors import UserError
from mcan_jax.config.loading import compute_short_hash
from mcan_jax.evaluation.stored_evaluations import (
    MethodResult,
    StoredEvaluation,
    find_parent_run,
    read_method_results,
)
from mcan_jax.evaluation.summary import METRICS_FILE


class MethodInput(NamedTuple):
    name: str
    paths: list[Path]  # Each is an evaluation directory, or contains some.


def parse_method_inputs(inputs: Sequence[MethodInput | Path]) -> list[MethodInput]:
    """Names each path in `inputs`. A path may have the form NAME=DIRECTORY, and equal NAMEs are one method."""
    methods: list[MethodInput] = []
    methods_by_name: dict[str, MethodInput] = {}
    for item in inputs:
        if isinstance(item, MethodInput):
            methods.append(item)
            continue
        name, _, directory = str(item).partition("=")
        if item.exists() or not name or not directory:
            methods += [MethodInput(_infer_method_name(path), [path]) for path in _expand_eval_directory(item)]
            continue
        if name not in methods_by_name:
            methods_by_name[name] = MethodInput(name, [])
            methods.append(methods_by_name[name])
        methods_by_name[name].paths.append(Path(directory).expanduser())
    return methods


def read_methods(methods: Sequence[MethodInput]) -> list[MethodResult]:
    """Returns one result for each method on each dataset."""
    directories_by_method = [
        [directory for path in method.paths for directory in _find_evaluation_directories(path)]
        for method in methods
    ]
    if sum(map(len, directories_by_method)) < 2:
        raise UserError("Pass at least two evaluations, as in --input=eval_a --input=eval_b.")
    return [
        result
        for method, directories in zip(methods, directories_by_method, strict=True)
        for result in read_method_results(method.name, method.paths[0], directories)
    ]


def get_default_comparison_directory(methods: Sequence[MethodInput]) -> Path:
    paths = [path.resolve() for method in methods for path in method.paths]
    return Path("runs", "compare", compute_short_hash(paths))


def _expand_eval_directory(path: Path) -> list[Path]:
    """Returns the evaluations in `path` if it is an eval/ directory, such as runs/eval, and else [path]."""
    if path.name != "eval" or (path / METRICS_FILE).exists():
        return [path]
    return [file.parent for file in sorted(path.glob(f"*/{METRICS_FILE}"))] or [path]


def _infer_method_name(path: Path) -> str:
    """Returns the directory's name, or the model's if the directory has a generated name."""
    path = path.resolve()
    if run_directory := find_parent_run(path):
        return run_directory.name
    if path.parts[-3:-1] == ("runs", "eval") and re.search("-[0-9a-f]{6}$", path.name):
        return StoredEvaluation.read(path).summary["model"]["run"]
    return path.name


def _find_evaluation_directories(path: Path) -> list[Path]:
    if (path / METRICS_FILE).exists():
        return [path]
    if directories := sorted(file.parent for file in path.rglob(METRICS_FILE)):
        return directories
    raise UserError(f"{path} contains no evaluation. Pass a directory that --mode=eval wrote.")
