"""Downloads the model file that hf://OWNER/NAME[@REVISION] names from the Hugging Face hub."""

import re
from pathlib import Path

from lesion_io.errors import UserError

HUB_PREFIX = "hf://"
HUB_SOURCE_PATTERN = re.compile(rf"{HUB_PREFIX}(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>\S+))?")
DEFAULT_FILENAME = "model.safetensors"


def is_hub_source(source: object) -> bool:
    return isinstance(source, str) and source.startswith(HUB_PREFIX)


def download_model_file(source: str) -> Path:
    """Returns the repository's `DEFAULT_FILENAME`, or its only safetensors file, from the hub's local cache.

    It downloads no code. Without a connection, it returns the cached copy of that revision.
    """
    if not (match := HUB_SOURCE_PATTERN.fullmatch(source)):
        raise UserError(f"{source} is not a valid hub name. Write hf://OWNER/NAME or hf://OWNER/NAME@REVISION.")
    directory = _download_snapshot(match["repository"], match["revision"])
    if (directory / DEFAULT_FILENAME).is_file():
        return directory / DEFAULT_FILENAME
    paths = sorted(directory.glob("*.safetensors"))
    if len(paths) != 1:
        raise UserError(
            f"{source} must have {DEFAULT_FILENAME}, or exactly one .safetensors file, at its top level, but "
            f"has {', '.join(path.name for path in paths) or 'none'}. Upload a file from --mode=export."
        )
    return paths[0]


def _download_snapshot(repository: str, revision: str | None) -> Path:
    import huggingface_hub  # Slow to import, and rarely needed.
    from huggingface_hub import errors

    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision, allow_patterns="*.safetensors", ignore_patterns="*/*"
            )
        )
    except errors.RevisionNotFoundError:
        raise UserError(
            f"{HUB_PREFIX}{repository} has no revision '{revision}'. Name a branch, a tag or a commit hash."
        ) from None
    except errors.RepositoryNotFoundError, errors.HFValidationError:
        raise UserError(
            f"{HUB_PREFIX}{repository} does not exist, or is private or gated. Check the name, or run: "
            "hf auth login"
        ) from None
    except Exception as error:  # huggingface_hub does not wrap the exceptions of its HTTP client.
        raise UserError(
            f"Cannot download {HUB_PREFIX}{repository} ({type(error.__cause__ or error).__name__}). Check the "
            "connection, HF_HUB_OFFLINE and the free space in HF_HOME, or name a local copy of the model file."
        ) from error
