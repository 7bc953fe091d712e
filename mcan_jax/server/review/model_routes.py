"""The routes that fine-tune a model, list the models, and activate one."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.responses import Response

from mcan_jax.bundled import BUNDLED_MODELS
from mcan_jax.server.app import AsciiJsonResponse
from mcan_jax.server.review.fine_tuning import FineTuningManager
from mcan_jax.server.review.fine_tuning_results import MIN_TEST_IMAGE_COUNT, FineTuningResult, read_result
from mcan_jax.server.review.model_selector import COMMAND_MODEL_ID, ModelSelector
from mcan_jax.server.review.prediction_worker import PredictionWorker
from mcan_jax.server.review.settings import ModelSpec


class ActivateModelRequest(BaseModel):
    id: str


def create_model_router(
    selector: ModelSelector, fine_tuning: FineTuningManager, worker: PredictionWorker
) -> APIRouter:
    router = APIRouter(prefix="/api")

    @router.get("/models")
    def list_models() -> Response:
        """It is separate from the polled state, since counting the outdated masks reads every record."""
        is_redoing = worker.is_redoing  # Read first, so that the count is final whenever it is False.
        specs = selector.list_specs()
        return AsciiJsonResponse(
            {
                "models": [_serialize_model(model_id, spec) for model_id, spec in specs.items()],
                "activeId": next((key for key, spec in specs.items() if spec == selector.active_spec), None),
                "isRedoing": is_redoing,
                "outdatedCount": None if is_redoing else len(worker.list_outdated_jobs()),
            }
        )

    @router.post("/models/activate")
    def activate_model(request: ActivateModelRequest) -> None:
        selector.activate_model(request.id, worker)

    @router.post("/fine-tuning/start")
    def start_fine_tuning() -> None:
        fine_tuning.start(selector.active_spec)

    router.post("/fine-tuning/stop")(fine_tuning.stop)
    return router


def _serialize_model(model_id: str, spec: ModelSpec) -> dict[str, Any]:
    is_fine_tuned = model_id not in (COMMAND_MODEL_ID, *BUNDLED_MODELS)
    result = read_result(Path(spec.source)) if is_fine_tuned else None
    return {
        "id": model_id,
        "source": spec.source,
        "overrides": spec.overrides,
        "result": _serialize_result(result) if result else None,
    }


def _serialize_result(result: FineTuningResult) -> dict[str, Any]:
    return {
        "verdict": result.verdict,
        "initialSource": result.initial_source,
        "imageCount": result.image_count,
        "testImageCount": result.test_image_count,
        "minTestImageCount": MIN_TEST_IMAGE_COUNT,
        "meanDifference": result.mean_difference,
        "scores": result.scores,  # Each is [image count, before, after].
        "excludedCount": result.excluded_count,
        "leakedCount": result.leaked_count,
    }
