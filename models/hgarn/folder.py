"""A model folder, format 1: one safetensors file, with the settings and vocabulary in its header.

Being one file, it is replaced at a stroke under a worker that is watching it.
"""

import json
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

FORMAT = 1
MODEL_FILE = "model.safetensors"


@dataclass(frozen=True)
class Vocabulary:
    """What each row of the embeddings stands for. The first of each is UNKNOWN."""

    users: list[str]
    trained_until_ms: list[int]  # the start of each user's last visit, validation's included
    activities: list[str]
    locations: list[str]
    keys: list[int]
    lats: list[float]
    lons: list[float]
    activity_of: list[int]  # each location's
    visitors: list[int]  # how many users have been to each
    visit_rule: str  # the options that found the visits; none for check-ins


@dataclass(frozen=True)
class Trained:
    model: HGARN
    vocabulary: Vocabulary
    id: str = ""  # of the contents; a user's state is good only for the model that made it


def save(folder: Path, trained: Trained) -> None:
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
    path = folder / MODEL_FILE
    if not path.is_file():
        raise RoamcastError(
            f"{folder} holds no model: name a folder that `roamcast hgarn train` wrote"
        )
    tensors, header = read(path)
    with _reading(path):
        if header["format"] != FORMAT:
            raise RoamcastError(
                f"{folder} holds model format {header['format']}, and this release reads format "
                f"{FORMAT}: upgrade roamcast"
            )
        vocabulary = Vocabulary(**header["vocabulary"])
        graph = Graph(*(Edges(**under(f"graph.{layer}.", tensors)) for layer in Graph._fields))
        model = HGARN(Config(**header["config"]), len(vocabulary.users), graph)
        model.load_state_dict(under("weights.", tensors))
        return Trained(model.eval(), vocabulary, header["id"])


def write(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    draft = path.with_name(f".{path.name}.partial")
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    draft.write_bytes(safetensors.torch.save(tensors, {"roamcast": json.dumps(header)}))
    draft.replace(path)


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with _reading(path), safetensors.safe_open(path, "pt") as file:
        header = json.loads((file.metadata() or {})["roamcast"])
        return {name: file.get_tensor(name).clone() for name in file.offset_keys()}, header


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RoamcastError(f"cannot read {path}: {error.strerror or error}") from None
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError):
        raise RoamcastError(
            f"{path} is damaged, or is not roamcast's: delete it, and train again"
        ) from None


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
