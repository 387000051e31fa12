"""Opening a model folder, where PyTorch may not be installed. Light to import."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings

if TYPE_CHECKING:
    from roamcast.models.hgarn.folder import Trained
    from roamcast.stream.hgarn.engine import HgarnEngine


def load(model: Path, settings: Settings | None = None) -> "Trained":
    require_torch()

    from roamcast.models.hgarn import folder

    trained = folder.load(model)
    rule = trained.vocabulary.visit_rule
    if settings and rule not in ("", settings.visit_rule):
        raise RoamcastError(f"the model in {model} was trained with {rule}: pass that")
    return trained


def load_engine(model: Path | None, settings: Settings) -> "HgarnEngine | None":
    if model is None:
        return None
    trained = load(model, settings)

    from roamcast.stream.hgarn.engine import HgarnEngine

    return HgarnEngine(trained, settings)


def require_torch() -> None:
    if not all(map(find_spec, ("torch", "safetensors"))):
        raise RoamcastError("HGARN needs PyTorch: in roamcast's folder, run pip install '.[hgarn]'")
