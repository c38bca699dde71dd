"""FID, as in clean-fid's `legacy_tensorflow` mode: its TorchScript Inception on unresized pixels."""

import base64
import math
import zipfile
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel

from datastore import InputError, Store
from datastore.convert.fetch import REMOTES
from hpc.engine.evaluator import Details, Evaluator, Row, Sums
from hpc.engine.metadata import DataDescription
from hpc.vtvfm import scores
from hpc.vtvfm.config import Config
from hpc.vtvfm.evaluation import shown
from hpc.vtvfm.sampling import Sampler, block_size

if TYPE_CHECKING:
    from hpc.vtvfm.model import Generator

#: Enough that an item's file is worth writing, and few enough that little is lost when a job is stopped.
_BLOCKS_PER_ITEM = 4
#: FID is defined on this many samples, and on Inception's features, which are this many.
_SAMPLES, _FEATURES = 50_000, 2048


class Features(BaseModel):
    """What a few blocks of samples gave."""

    #: (sample, feature) as little-endian float32, in base 64.
    features: str
    #: The network calls made for each block.
    calls: list[int]
    shown: list[Any] | None = None


class FrechetEvaluator(Evaluator):
    """Each item is the features of a few blocks of samples."""

    def __init__(self, recipe: Config, store: Store, split: str) -> None:
        settings, self._recipe = recipe.evaluate, recipe
        if store.kind != "images":
            raise InputError(f"FID is for images, and {store.path} holds {store.kind}")
        self._network_file, self._count = Path(str(settings.fid_network)), settings.samples or _SAMPLES
        try:
            with np.load(str(settings.fid_statistics)) as file:
                self._mean, self._covariance = file["mu"].astype(np.float64), file["sigma"].astype(np.float64)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{settings.fid_statistics} must be an .npz file with mu and sigma ({error})") from error
        if not zipfile.is_zipfile(self._network_file):
            raise InputError(f"{self._network_file} is truncated, or is not a TorchScript file")
        official = self._network_file.name == REMOTES["fid"][0].name and len(self._mean) == _FEATURES
        self.frames = []
        self.notes: list[str] = [f"{self._count:,} samples against the statistics in {settings.fid_statistics}."]
        if official:
            self._score = "fid" if self._count == _SAMPLES else f"fid_{self._count}"
        else:
            self._score = "frechet"
            self.notes.append(f"{self._network_file.name} is not the Inception network, so this distance is not FID.")
        blocks = range(math.ceil(self._count / block_size(DataDescription.of(store))))
        self._items = [
            (s, blocks[i : i + _BLOCKS_PER_ITEM]) for s in settings.samplers() for i in blocks[::_BLOCKS_PER_ITEM]
        ]
        self.names = [f"{sampler}-{span.start}" for sampler, span in self._items]

    @cached_property
    def _network(self) -> Any:
        import torch

        return torch.jit.load(self._network_file, "cpu").eval()

    def score(self, model: "Generator", item: int) -> Sums:
        import torch

        from hpc.nets.precision import full_float32

        name, blocks = self._items[item]
        settings = self._recipe.evaluate.model_copy(update={"sampler": name})
        sampler, network = Sampler(self._recipe, model.data, self._count, settings), self._network.to(model.device)
        images = [sampler.draw(model, block) for block in blocks]
        with torch.no_grad(), full_float32(model.device):  # the reference statistics were taken in float32
            features = torch.cat([network(model.tensor(block), return_features=True) for block in images]).cpu().numpy()
        if features.shape[1] != len(self._mean):
            raise InputError(
                f"{self._network_file} gives {features.shape[1]} features, but the statistics have {len(self._mean)}"
            )
        return Features(
            features=base64.b64encode(features.astype("<f4").tobytes()).decode(),
            calls=sampler.calls,
            shown=shown(images[0]) if blocks.start == 0 else None,
        ).model_dump()

    def summarise(self, items: list[Sums]) -> tuple[list[Row], Details]:
        rows, pictures = [], {}
        for sampler in self._recipe.evaluate.samplers():
            own = [Features(**item) for item, (name, _) in zip(items, self._items, strict=True) if name == sampler]
            encoded = b"".join(base64.b64decode(part.features) for part in own)
            features = np.frombuffer(encoded, "<f4").reshape(self._count, -1)
            mean, covariance = features.mean(0, dtype=np.float64), np.cov(features.T)
            distance = scores.frechet(mean, covariance, self._mean, self._covariance)
            calls = float(np.mean([calls for part in own for calls in part.calls]))
            rows.append(Row(labels={"samples": sampler}, values={"calls": calls, self._score: distance}))
            pictures[sampler] = own[0].shown
        return rows, {"kind": "images", "samples": pictures, "spectra": {}}
