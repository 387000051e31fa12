"""This module opens an HGARN model folder, or explains that PyTorch is missing.

It imports PyTorch only when a model is loaded, so it is quick and safe to import anywhere.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings

if TYPE_CHECKING:
    from roamcast.models.hgarn.folder import Trained
    from roamcast.stream.hgarn.engine import HgarnEngine


def load(model: Path, settings: Settings | None = None) -> Trained:
    """Load the trained model in the folder `model`.

    Raises RoamcastError if PyTorch is missing, if the folder cannot be read, or if the model was
    trained on visits that were found by another rule than that of `settings`.
    """
    require_torch()

    from roamcast.models.hgarn import folder

    trained = folder.load(model)
    rule = trained.vocabulary.visit_rule
    if settings and rule not in ("", settings.visit_rule):
        raise RoamcastError(f"the model in {model} was trained with {rule}: pass the same options")
    return trained


def load_engine(model: Path | None, settings: Settings) -> HgarnEngine | None:
    """Return an engine that runs the model in the folder `model`, or None if that is None."""
    if model is None:
        return None
    trained = load(model, settings)

    from roamcast.stream.hgarn.engine import HgarnEngine

    return HgarnEngine(trained, settings)


def require_torch() -> None:
    """Raise RoamcastError, saying what to install, if PyTorch or safetensors is missing."""
    if not all(map(find_spec, ("torch", "safetensors"))):
        raise RoamcastError("HGARN needs PyTorch: in roamcast's folder, run pip install '.[hgarn]'")
