"""This module saves and loads a model folder, which holds a trained HGARN.

The folder has one safetensors file, with the settings and vocabulary in its header. A
single file can be replaced atomically while a worker is watching it.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from roamcast.models.errors import RoamcastError
from roamcast.models.hgarn.attention import Edges
from roamcast.models.hgarn.config import Config
from roamcast.models.hgarn.model import HGARN, Graph

FORMAT = 2
MODEL_FILE = "model.safetensors"


@dataclass(frozen=True)
class Vocabulary:
    """The vocabulary says what each row of the embeddings stands for. Row 0 is always UNKNOWN.

    Attributes:
        users: The id of each user.
        trained_until_ms: When each user's last visit began, the validation visits included.
        activities: The name of each activity.
        locations: The place id of each location.
        keys: The `place_key` of each location.
        lats: The latitude at which each location is shown to other users.
        lons: The longitude at which each location is shown to other users.
        activity_of: The number of each location's activity.
        is_public: Whether each location may be shown to users who have not been there.
        visit_rule: The options with which the visits were found. It is empty for check-ins.
    """

    users: list[str]
    trained_until_ms: list[int]
    activities: list[str]
    locations: list[str]
    keys: list[int]
    lats: list[float]
    lons: list[float]
    activity_of: list[int]
    is_public: list[bool]
    visit_rule: str


@dataclass(frozen=True)
class Trained:
    """A trained model comes with its vocabulary and, once it has been loaded, an `id`.

    The `id` is a hash of the saved contents. A user state is valid only for the model that made it.
    """

    model: HGARN
    vocabulary: Vocabulary
    id: str = ""


def save(folder: Path, trained: Trained) -> None:
    """Write a trained model into an existing folder, replacing any model that is there."""
    model = trained.model
    tensors = {f"weights.{name}": tensor for name, tensor in model.state_dict().items()}
    for layer, edges in model.graph._asdict().items():
        tensors |= {f"graph.{layer}.{name}": tensor for name, tensor in edges._asdict().items()}
    header = {"config": asdict(model.config), "vocabulary": asdict(trained.vocabulary)}
    digest = blake2b(json.dumps(header).encode(), digest_size=8)
    for tensor in tensors.values():
        digest.update(tensor.cpu().contiguous().numpy())
    write(folder / MODEL_FILE, tensors, {"format": FORMAT, "id": digest.hexdigest(), **header})


def load(folder: Path) -> Trained:
    """Load the model in a folder onto the CPU, in evaluation mode.

    Raises RoamcastError if the model is missing, unreadable, damaged or of a later format.
    """
    path = folder / MODEL_FILE
    if not path.is_file():
        raise RoamcastError(
            f"{folder} holds no model: name a folder that `roamcast hgarn train` wrote"
        )
    tensors, header = read(path)
    with _reading(path):
        if header["format"] > FORMAT:
            raise RoamcastError(
                f"{folder} holds model format {header['format']}, and this release reads formats "
                f"up to {FORMAT}: upgrade roamcast"
            )
        if header["format"] == 1:
            _hide_locations(header["vocabulary"], folder)
        if "discovery" not in header["config"]:
            header["config"]["discovery"] = False
            tensors |= {f"graph.groups.{name}": Tensor() for name in Edges._fields}
        vocabulary = Vocabulary(**header["vocabulary"])
        graph = Graph(*(Edges(**under(f"graph.{layer}.", tensors)) for layer in Graph._fields))
        model = HGARN(Config(**header["config"]), len(vocabulary.users), graph)
        model.load_state_dict(under("weights.", tensors))
        return Trained(model.eval(), vocabulary, header["id"])


def _hide_locations(vocabulary: dict[str, Any], folder: Path) -> None:
    """Convert a vocabulary of format 1, which cannot tell a café from a large family's home."""
    vocabulary["is_public"] = [False] * len(vocabulary.pop("visitors"))
    logging.getLogger("roamcast").warning(
        "The model in %s does not know which places are homes, and so suggests no new place: "
        "train it again.",
        folder,
    )


def write(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """Write a safetensors file with `header` as JSON, replacing any old file atomically."""
    draft = path.with_name(f".{path.name}.partial")
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    draft.write_bytes(safetensors.torch.save(tensors, {"roamcast": json.dumps(header)}))
    draft.replace(path)


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header that `write` stored, or raise RoamcastError."""
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        header = json.loads((file.metadata() or {})["roamcast"])
        return {name: file.get_tensor(name).clone() for name in file.offset_keys()}, header


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn the errors that an unreadable or damaged file causes into a RoamcastError."""
    try:
        yield
    except OSError as error:
        raise RoamcastError(f"cannot read {path}: {error.strerror or error}") from None
    except safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError:
        raise RoamcastError(
            f"{path} is damaged, or is not roamcast's: delete it, and train again"
        ) from None


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, with that prefix removed."""
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
