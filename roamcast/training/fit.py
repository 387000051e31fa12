"""This module trains HGARN epoch by epoch, and saves the result in a model folder.

Training should stop once the validation loss no longer improves. A checkpoint is written after each
epoch, so an interrupted run can resume.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch

from roamcast.models.hgarn import folder, training
from roamcast.models.hgarn.config import Config
from roamcast.models.hgarn.model import HGARN
from roamcast.training.dataset import Dataset

CHECKPOINT_FILE = "checkpoint.safetensors"
PATIENCE = 2  # Training stops after this many epochs without a better validation loss.


@dataclass
class Progress:
    """Progress records how many epochs are done, and which had the lowest validation loss."""

    epochs: int = 0
    loss: float = math.inf  # The validation loss after the latest epoch.
    best_epoch: int = 0
    best_loss: float = math.inf

    @property
    def improving(self) -> bool:
        """Tell whether the best epoch is recent enough for another to be worth running."""
        return self.epochs < self.best_epoch + PATIENCE


class Fit:
    """A fit is one training run. Call `epoch` while `progress.improving`, and then `finish`."""

    def __init__(self, dataset: Dataset, config: Config, seed: int, out: Path) -> None:
        """Create the model, on CUDA if there is one. This seeds PyTorch for the whole process.

        If the folder `out` holds a checkpoint of the same visits, settings and seed, the run
        resumes from it.
        """
        torch.manual_seed(seed)
        # Weight decay makes many denormal numbers, and arithmetic on them is slow on a CPU.
        torch.set_flush_denormal(True)
        self._dataset, self._seed, self._out = dataset, seed, out
        self._model = HGARN(config, len(dataset.vocabulary.users), dataset.graph)
        self._model.to("cuda" if torch.cuda.is_available() else "cpu")
        self._optimizer = training.optimizer_for(self._model)
        self._best = copy.deepcopy(self._model.state_dict())
        self.progress = Progress()
        digest = blake2b(repr((config, seed, dataset.vocabulary)).encode(), digest_size=8)
        digest.update(dataset.sequences.visits.numpy().data)
        self._run = digest.hexdigest()
        if (out / CHECKPOINT_FILE).exists():
            self._resume()

    def epoch(self, advance: Callable[[float], None]) -> None:
        """Train for one epoch, measure the validation loss, and write a checkpoint.

        `advance` is called after each batch with the percentage of the epoch that it made up.
        """
        model, done, data = self._model, self.progress, self._dataset.sequences
        training.train_epoch(model, self._optimizer, data, done.epochs, self._seed, advance=advance)
        done.epochs, done.loss = done.epochs + 1, training.validate(model, data)
        if done.loss < done.best_loss:
            done.best_epoch, done.best_loss = done.epochs, done.loss
            self._best = copy.deepcopy(model.state_dict())
        self._checkpoint()

    def finish(self, advance: Callable[[float], None]) -> None:
        """Save the model of the best epoch, and delete the checkpoint.

        With `Config.closing_pass`, the model first trains for one more pass that includes the
        validation visits. They are each user's latest, and so too informative to waste.
        """
        model, data, epoch = self._model, self._dataset.sequences, self.progress.best_epoch
        model.load_state_dict(self._best)
        if model.config.closing_pass:
            training.train_epoch(
                model, self._optimizer, data, epoch, self._seed, closing=True, advance=advance
            )
        folder.save(self._out, folder.Trained(model, self._dataset.vocabulary))
        (self._out / CHECKPOINT_FILE).unlink()

    def _checkpoint(self) -> None:
        parts = {"latest": self._model.state_dict(), "best": self._best}
        parts |= {f"adam.{i}": state for i, state in self._optimizer.state_dict()["state"].items()}
        tensors = {f"{part}.{k}": v for part, state in parts.items() for k, v in state.items()}
        folder.write(
            self._out / CHECKPOINT_FILE,
            tensors,
            {"run": self._run, "progress": asdict(self.progress)},
        )

    def _resume(self) -> None:
        """Restore the model, optimiser and progress, unless the checkpoint is of another run."""
        tensors, header = folder.read(self._out / CHECKPOINT_FILE)
        if header["run"] != self._run:
            return
        self.progress, self._best = Progress(**header["progress"]), folder.under("best.", tensors)
        self._model.load_state_dict(folder.under("latest.", tensors))
        adam: dict[str, Any] = self._optimizer.state_dict()
        moments = {
            i: folder.under(f"adam.{i}.", tensors) for i in adam["param_groups"][0]["params"]
        }
        self._optimizer.load_state_dict(adam | {"state": {i: m for i, m in moments.items() if m}})
