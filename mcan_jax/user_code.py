"""Loads and hashes the code that a config references as `module:name`, such as a model or a loss."""

import bisect
import dis
import functools
import hashlib
import importlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from lesion_io.errors import UserError

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
PROJECT_PACKAGES = ("mcan_jax", "lesion_io")  # Libraries, also when they are imported from a checkout.
# Python and Flax generate these, and their code differs between releases.
GENERATED_METHODS = (
    "__init__",
    "__repr__",
    "__eq__",
    "__hash__",
    "__replace__",
    "__annotate_func__",
    "__annotate__",
)
FLAX_ATTRIBUTES = ("name", "parent", "scope", "_parent_ref", "_state", "_compact_name_scope_methods")
CLASS_METADATA = ("__doc__", "__firstlineno__")  # The body of a class inside a function assigns these.


def is_reference(name: str) -> bool:
    return ":" in name


def get_reference(definition: Any) -> str:
    return f"{definition.__module__}:{definition.__qualname__}"


def load_reference(reference: str) -> Any:
    """Imports the referenced module, which runs its code, and returns the class or function."""
    module_name, _, name = reference.partition(":")
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module_name))
    except Exception as error:  # Importing runs user code, which can raise anything.
        raise UserError(
            f"{reference} could not be loaded. {type(error).__name__}: {error}. It must be defined at the top "
            "level of a module that Python can import, such as a file in the current directory."
        ) from error


def is_nnx_class(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # Importing it is slow, and defining a subclass has already done so.
    return nnx is not None and isinstance(value, type) and issubclass(value, nnx.Module)


def compute_code_digest(reference: str) -> str:
    """Hashes a definition, and the user's other definitions and constants that it references.

    It hashes the loaded bytecode, so it works in a notebook. Comments, docstrings and unreferenced
    definitions do not count. Bytecode differs between Python versions, so the digest starts with the version.
    """
    return CodeHasher(reference).compute_digest()


def is_comparable(stored_digest: str) -> bool:
    """Returns whether `stored_digest` was computed by the running Python version."""
    return stored_digest.startswith(f"{PYTHON_VERSION}-")


class CodeHasher:
    """Traverses everything that determines what a definition computes, up to installed libraries."""

    PREFIX = f"{PYTHON_VERSION}-v2-"

    def __init__(self, reference: str) -> None:
        self._reference = reference
        self._package = reference.partition(":")[0].partition(".")[0]
        self._visited: list[Any] = []
        self._skipped_methods = set(GENERATED_METHODS)
        if is_nnx_class(load_reference(reference)):  # An NNX module creates its layers there.
            self._skipped_methods.remove("__init__")

    def compute_digest(self) -> str:
        text = "\n".join(self._serialize(load_reference(self._reference)))
        return self.PREFIX + hashlib.sha256(text.encode()).hexdigest()[:16]

    def list_code_contents(self, code: CodeType) -> list[Any]:
        """Returns each instruction with its operand's value, since a docstring shifts the indices."""
        instructions = [
            each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "NOP")
        ]
        offsets = [instruction.offset for instruction in instructions]
        contents: list[Any] = []
        for instruction in instructions:
            if instruction.opname == "STORE_NAME" and instruction.argval in CLASS_METADATA:
                contents.pop()
            elif instruction.opcode in dis.hasjump:
                contents.append((instruction.opname, bisect.bisect_left(offsets, instruction.argval)))
            elif instruction.opcode in (*dis.hasconst, *dis.hasname):
                # The repr covers constants that are not serialized, such as slices.
                has_unstable_repr = isinstance(instruction.argval, CodeType | frozenset)
                contents.append(
                    (instruction.opname, instruction.argval if has_unstable_repr else instruction.argrepr)
                )
            else:
                contents.append((instruction.opname, instruction.arg))
        return contents

    def _serialize(self, value: Any) -> Iterator[str]:
        if value is None or isinstance(value, str | bytes | int | float | complex):
            yield repr(value)
        elif isinstance(value, tuple | list):
            for item in value:
                yield from self._serialize(item)
        elif isinstance(value, dict):
            yield from self._serialize(list(value.items()))
        elif isinstance(value, set | frozenset):
            yield from sorted(map(repr, value))
        elif isinstance(value, functools.partial):
            yield from self._serialize([value.func, value.args, value.keywords])
        elif isinstance(value, staticmethod | classmethod):
            yield from self._serialize(value.__func__)
        elif isinstance(value, CodeType):
            yield from self._serialize(self.list_code_contents(value))
        elif inspect.isclass(value) or inspect.isroutine(value) or hasattr(value, "__wrapped__"):
            yield from self._serialize_definition(inspect.unwrap(value))
        elif hasattr(value, "__array__"):
            yield from self._serialize(np.asarray(value).tobytes())
        elif isinstance(value, ConfigDict):
            yield from self._serialize(value.to_dict())
        elif self._is_user_module(inspect.getmodule(type(value))) and self._mark_visited(value):
            yield from self._serialize([type(value), getattr(value, "__dict__", None)])

    def _mark_visited(self, value: Any) -> bool:
        """Returns False if `value` was already visited."""
        if any(value is other for other in self._visited):
            return False
        self._visited.append(value)
        return True

    def _serialize_definition(self, definition: Any) -> Iterator[str]:
        if not self._mark_visited(definition):
            return
        if not self._is_user_module(inspect.getmodule(definition)):
            yield getattr(definition, "__name__", "")
        elif inspect.isclass(definition):
            yield from self._serialize_class(definition)
        elif isinstance(definition, FunctionType):
            yield from self._serialize_function(definition)

    def _serialize_class(self, definition: type) -> Iterator[str]:
        yield from self._serialize(definition.__bases__)
        fields = inspect.get_annotations(definition)
        for name, member in sorted(vars(definition).items()):
            function = inspect.unwrap(getattr(member, "fget", member))  # `fget` is a property's function.
            if isinstance(function, FunctionType) and name not in fields:
                if name not in self._skipped_methods and self._is_user_module(inspect.getmodule(function)):
                    yield from self._serialize([name, function])
            elif not name.startswith("__") and name not in FLAX_ATTRIBUTES:
                yield from self._serialize([name, member])

    def _serialize_function(self, function: FunctionType) -> Iterator[str]:
        yield from self._serialize([function.__code__, function.__defaults__, function.__kwdefaults__])
        yield from self._serialize([cell.cell_contents for cell in function.__closure__ or ()])
        attributes = _find_loaded_names(function.__code__, ("LOAD_ATTR", "LOAD_METHOD"))
        for value in map(function.__globals__.get, _find_loaded_names(function.__code__, ("LOAD_GLOBAL",))):
            if not isinstance(value, ModuleType):
                yield from self._serialize(value)
            elif self._is_user_module(value):
                yield from self._serialize([vars(value).get(name) for name in attributes])

    def _is_user_module(self, module: ModuleType | None) -> bool:
        if not module:
            return False
        package = module.__name__.partition(".")[0]
        if package in (self._package, "__main__"):
            return True
        path = getattr(module, "__file__", None)
        return path is not None and package not in PROJECT_PACKAGES and not path.startswith(LIBRARY_DIRECTORIES)


def _find_loaded_names(code: CodeType, opnames: tuple[str, ...]) -> list[str]:
    """Returns the operands of the instructions in `opnames`, in `code` and in its nested functions."""
    names = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in opnames}
    nested_code = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return sorted(names.union(*(_find_loaded_names(each, opnames) for each in nested_code)))
