"""Migrations of run directories, model files and the configs inside them.

| What        | Format | Difference from the next format                                          |
|-------------|--------|--------------------------------------------------------------------------|
| Run         | 1      | Checkpoints have no checksum or perceptual hashes                        |
| Run         | 2      | The best checkpoint has only "params", and the record has no code digest |
| Model file  | 1      | As run format 2                                                          |
| Code digest | 1      | It covers docstrings, and has no "v2" in its prefix                      |

A new config field needs no new format: a record that lacks it gets the value that keeps its behavior.
"""

from types import CodeType
from typing import TYPE_CHECKING, Any, override

from lesion_io.errors import UserError
from mcan_jax import user_code
from mcan_jax.config.fields import create_default_sections, create_model_section

if TYPE_CHECKING:
    from mcan_jax.models.interface import Variables

JsonObject = dict[str, Any]
RUN_FORMAT, MODEL_FILE_FORMAT = 3, 2
# The value of a field in a record that predates it, where that is not the field's default.
LEGACY_DEFAULTS: JsonObject = {
    "data": {"group_duplicates": False, "duplicate_search": "upright"},
    "train": {"review_share": 0.0},
}
# The fields that a built-in model has gained since its first release, with their defaults.
ADDED_MODEL_FIELDS: dict[str, JsonObject] = {
    "mcan": {"dtype": "float32", "skip_block": "", "stage_block": ""},
    "mobile_unet": {"dtype": "float32", "clicks": False},
    "unet": {"dtype": "float32"},
    "attention_unet": {"dtype": "float32"},
}


def omit_added_defaults(model_section: JsonObject) -> JsonObject:
    """Removes the added fields that have their defaults, which would change a stored model's checksum."""
    defaults = ADDED_MODEL_FIELDS.get(model_section["name"], {}).items()
    return {name: value for name, value in model_section.items() if (name, value) not in defaults}


def check_format_version(path: object, version: int, *, newest: int) -> None:
    if version > newest:
        raise UserError(f"{path} has format {version}, from a newer release. Upgrade mcan-jax to open it.")


def migrate_config(stored_config: JsonObject) -> JsonObject:
    """Adds the missing fields of every section but `model`, whose defaults would need the model's import."""
    defaults = create_default_sections(stored_config["model"]["name"]).to_dict()
    return _merge_recursively(_merge_recursively(defaults, LEGACY_DEFAULTS), stored_config)


def migrate_run_record(record: JsonObject) -> JsonObject:
    """Migrates the contents of a run's config.json."""
    config, model_name = migrate_config(record["config"]), record["config"]["model"]["name"]
    if not user_code.is_reference(model_name):  # Resuming compares the configs field by field.
        config["model"] = create_model_section(model_name).to_dict() | config["model"]
    return {"code": {}} | record | {"config": config}


def migrate_best_checkpoint(arrays: JsonObject, metadata: JsonObject) -> tuple[Variables, JsonObject]:
    """A resumed run can have checkpoints of several formats, so the checkpoint's own version decides."""
    if "format_version" in metadata:
        return arrays, metadata
    leak_record = {"fingerprints": metadata.get("fingerprints")}
    defaults: JsonObject = {"pictures": leak_record, "earlier_training": [], "review_below": None}
    return {"params": arrays}, defaults | metadata


def migrate_latest_metadata(metadata: JsonObject) -> JsonObject:
    return {"earlier_training": []} | metadata


def migrate_model_file(metadata: JsonObject, arrays: JsonObject) -> tuple[JsonObject, Variables]:
    if metadata["format_version"] == 1:
        metadata, arrays = metadata | {"code": {}}, {"params": arrays}
    return metadata | {"config": migrate_config(metadata["config"])}, arrays


def recompute_code_digest(reference: str, stored_digest: str) -> str:
    """Returns the digest of the current code of `reference`, in the format of `stored_digest`."""
    is_current_format = stored_digest.startswith(user_code.CodeHasher.PREFIX)
    return (user_code.CodeHasher if is_current_format else _Format1CodeHasher)(reference).compute_digest()


class _Format1CodeHasher(user_code.CodeHasher):
    PREFIX = f"{user_code.PYTHON_VERSION}-"

    @override
    def list_code_contents(self, code: CodeType) -> list[Any]:
        return [code.co_code, code.co_names, code.co_consts]


def _merge_recursively(defaults: JsonObject, values: JsonObject) -> JsonObject:
    merged = defaults | values
    for name in defaults.keys() & values.keys():
        if isinstance(defaults[name], dict):
            merged[name] = _merge_recursively(defaults[name], values[name])
    return merged
