"""Migrates the review page's last fine-tuning result, which 0.3.0 stored in the job's state file."""

import json
from pathlib import Path

from lesion_io import tables

STATE_FILE, RESULT_DIRECTORY = ".mcan/fine-tuning/state.json", ".mcan/fine-tuning-results"


def migrate_fine_tuning_state(output_directory: Path) -> None:
    """Moves the scores to a file that the next job does not delete. It can be repeated after a kill."""
    try:
        state = json.loads((output_directory / STATE_FILE).read_bytes())
    except FileNotFoundError, NotADirectoryError:
        return
    if "photos" not in state:
        return
    if state["model"]:
        scores = {
            status: {"image_count": score["photos"], "before": score["before"], "after": score["after"]}
            for status, score in state["scores"].items()
        }
        result = {
            "initial_source": "",
            "image_count": state["photos"],
            "scores": scores,
            "p_value": None,  # It needs the per-image scores, which were not stored.
            "leaked_count": state["seen"],
        }
        (output_directory / RESULT_DIRECTORY).mkdir(exist_ok=True)
        tables.write_json(output_directory / RESULT_DIRECTORY / f"{Path(state['model']).stem}.json", result)
    tables.write_json(output_directory / STATE_FILE, {"stage": "done", "model": state["model"]})
