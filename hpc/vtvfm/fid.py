"""FID, as in clean-fid's `legacy_tensorflow` mode: its TorchScript Inception on unresized pixels."""

import base64
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from datastore import InputError, Store
from datastore.convert.fetch import REMOTES
from hpc.engine.evaluator import Evaluator, Row, Sums
from hpc.engine.metadata import DataDescription
from hpc.vtvfm import scores
from hpc.vtvfm.config import Config
from hpc.vtvfm.drawing import Drawer, block_size
from hpc.vtvfm.evaluation import shown

_BLOCKS_PER_ITEM = 4
_SAMPLES, _FEATURES = 50_000, 2048


class Frechet(Evaluator):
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
        self._score = ("fid" if self._count == _SAMPLES else f"fid_{self._count}") if official else "frechet"
        self.frames, self.notes = [], [f"{self._count:,} samples against the statistics in {settings.fid_statistics}."]
        self.notes += [f"{self._network_file.name} is not the Inception network, so this distance is not FID."] * (
            not official
        )
        blocks = range(-(-self._count // block_size(DataDescription.of(store))))
        self._items = [
            (s, blocks[i : i + _BLOCKS_PER_ITEM]) for s in settings.samplers() for i in blocks[::_BLOCKS_PER_ITEM]
        ]
        self.names = [f"{sampler}-{span.start}" for sampler, span in self._items]

    @cached_property
    def _network(self) -> Any:
        import torch

        return torch.jit.load(self._network_file, "cpu").eval()

    def score(self, model: Any, item: int) -> Sums:
        import torch

        sampler, blocks = self._items[item]
        drawer, network = Drawer(self._recipe, model.data, self._count, sampler), self._network.to(model.mean.device)
        images = [drawer.draw(model, block) for block in blocks]
        with torch.no_grad():
            features = torch.cat([network(model.tensor(block), return_features=True) for block in images]).cpu().numpy()
        if features.shape[1] != len(self._mean):
            raise InputError(
                f"{self._network_file} gives {features.shape[1]} features, but the statistics have {len(self._mean)}"
            )
        record = {"features": base64.b64encode(features.astype("<f4").tobytes()).decode(), "calls": drawer.calls}
        return record | ({"shown": shown(images[0])} if blocks.start == 0 else {})

    def summarise(self, records: list[Sums]) -> tuple[list[Row], dict[str, Any]]:
        rows: list[Row] = []
        pictures = {}
        for sampler in self._recipe.evaluate.samplers():
            own = [record for record, item in zip(records, self._items, strict=True) if item[0] == sampler]
            features = np.frombuffer(b"".join(base64.b64decode(r["features"]) for r in own), "<f4").reshape(
                self._count, -1
            )
            distance = scores.frechet(
                features.mean(0, dtype=np.float64), np.cov(features.T), self._mean, self._covariance
            )
            calls = float(np.mean([calls for record in own for calls in record["calls"]]))
            rows.append(Row(labels={"samples": sampler}, values={"calls": calls, self._score: distance}))
            pictures[sampler] = own[0]["shown"]
        return rows, {"kind": "images", "samples": pictures, "spectra": {}}
