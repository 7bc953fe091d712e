"""The declaration of a config field: its default, its range and its help text."""

import dataclasses
import math
from typing import Any

from lesion_io.errors import UserError


@dataclasses.dataclass(frozen=True)
class Field:
    """One config field.

    Attributes:
        default: The value that a config file starts from. Overrides are parsed as its type.
        help: What `mcan --list-fields` prints.
        minimum: The inclusive lower bound of a number.
        maximum: The inclusive upper bound of a number.
        choices: The allowed strings. If it is empty, any string is allowed.
        is_operational: Whether it may change when a run resumes, because it does not define the run.
        is_recorded_at_default: Whether a model's training record lists it when it has the default. The
            record is hashed, so a new field sets this to False to keep existing models' checksums.
    """

    default: Any
    help: str
    minimum: float = 0
    maximum: float = math.inf
    choices: tuple[str, ...] = ()
    is_operational: bool = False
    is_recorded_at_default: bool = True

    def validate(self, name: str, value: Any) -> None:
        """Raises UserError if `value` is not among the choices or is out of range."""
        if self.choices and value not in self.choices:
            raise UserError(f"{name} cannot be '{value}'. Choose from: {self._format_choices()}.")
        is_number = isinstance(value, int | float)
        if is_number and not (math.isfinite(value) and self.minimum <= value <= self.maximum):
            raise UserError(f"{name} cannot be {value}. It must be {self._format_range()}.")

    def format_help(self, name: str) -> str:
        """Returns two lines: the name with its default and allowed values, then the help text."""
        allowed = self._format_choices()
        if type(self.default) in (int, float):
            allowed = self._format_range()
        return f"{name} = {self.default!r}{f'  ({allowed})' if allowed else ''}\n    {self.help}"

    def _format_choices(self) -> str:
        return ", ".join(filter(None, self.choices))

    def _format_range(self) -> str:
        if self.maximum < math.inf:
            return f"from {self.minimum} to {self.maximum}"
        return f"{self.minimum} or more" if self.minimum > -math.inf else "finite"


def declare_fraction(default: float, help: str, **options: Any) -> Field:
    """Returns a field with a range of 0 to 1. `options` are other attributes of `Field`."""
    return Field(default, help, maximum=1, **options)


def declare_choice(*choices: str, help: str, **options: Any) -> Field:
    """Returns a field that takes one of `choices`, of which the first is the default."""
    return Field(choices[0], help, choices=choices, **options)
