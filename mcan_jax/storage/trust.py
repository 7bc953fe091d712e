"""Decides whether the code that a run or model file references may be imported, and whether it has changed."""

import logging
from collections.abc import Collection, Mapping
from typing import NamedTuple

from lesion_io.errors import UserError
from mcan_jax import user_code
from mcan_jax.storage.migrations.runs import recompute_code_digest

TRUST_FLAG = "--trust-model-code (in Python, trust_model_code=True)"

log = logging.getLogger(__name__)


class TrustPolicy(NamedTuple):
    trusted_references: Collection[str] = ()  # Those in the user's own config.
    trust_all: bool = False

    def check_trusted(self, references: Collection[str], *, source: object) -> None:
        """Raises UserError for a reference that only `source` has, since importing it would run its code."""
        for reference in filter(user_code.is_reference, references):
            if reference not in self.trusted_references and not self.trust_all:
                raise UserError(
                    f"{source} references {reference}, and importing it would run its code. If you trust it, "
                    f"pass {TRUST_FLAG}, or name it in your own config."
                )

    def check_unchanged(self, digests: Mapping[str, str], *, source: object) -> None:
        """Raises UserError if the code differs from `digests`. With `trust_all`, it only warns."""
        if not (changed := find_changed_code(digests)):
            return
        cause = f"{' and '.join(changed)} has changed since {source} was trained"
        if not self.trust_all:
            raise UserError(
                f"{cause}. Undo the change, or train again in another --workdir. To use the old weights "
                f"with the new code, pass {TRUST_FLAG}."
            )
        log.warning("%s, so these are the old weights with the new code.", cause)


def find_changed_code(digests: Mapping[str, str]) -> list[str]:
    """Imports the references in `digests`, and returns those whose code differs from its digest."""
    changed = []
    for reference, digest in digests.items():
        if not user_code.is_comparable(digest):
            log.warning("Changes to %s cannot be detected: it was trained under another Python.", reference)
        elif recompute_code_digest(reference, digest) != digest:
            changed.append(reference)
    return changed
