"""Training the refiner: what applies to this store, the batches, the objective and validation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from datastore import Store
from datastore.loading.cache import Loader
from datastore.physics.navier_stokes import SOLVER_BYTES_PER_POINT
from datastore.physics.spectral import energy_spectrum
from hpc.engine.metadata import DataDescription
from hpc.engine.randomness import generator, shuffled
from hpc.engine.task import Batch, Cost, FirstStart, Resources, Task
from hpc.nets.blocks import Norm
from hpc.refiner.config import Config
from hpc.refiner.model import Context, Fitted, Refiner
from hpc.refiner.prior import FINER, fit_closure
from hpc.refiner.symmetry import Symmetries

_FITTING_WINDOWS = 4
_VALIDATION_WINDOWS = 32


def _spread(values: np.ndarray, most: int) -> list[int]:
    return values[np.unique(np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(int))].tolist()


class RefinerTask(Task[Config, Refiner]):
    recomputations = ("none", "norms", "blocks")
    best: str | None = "mse"

    def __init__(self, recipe: Config, store: Store) -> None:
        super().__init__(recipe, store)
        self.region = recipe.region(store)
        self.space = [cut.stop for cut in self.region]
        self.crop = [min(n, recipe.data.crop or n) for n in self.space]
        self.periodic = [wraps and n == c for wraps, n, c in zip(store.periodic, store.space, self.crop, strict=True)]
        self.starts = store.windows("train", recipe.window(recipe.data.rounds))
        held_out: Any = (
            store.windows("val", recipe.window(1), recipe.model.horizon) if "val" in store.attrs["splits"] else []
        )
        self._held_out = _spread(np.asarray(held_out), _VALIDATION_WINDOWS)
        self.validations = len(self._held_out)
        if not self.validations:
            self.notes.append(
                "The val split holds no whole window, so there is no validation and the last weights are kept."
            )
        self._velocity = [store.channels.index(name) for name in "uvw" if name in store.channels]
        self.symmetries = None
        if recipe.data.augment and len(self._velocity) < 3:
            self.notes.append("Augmentation is off: a symmetry needs u, v and w together.")
        elif recipe.data.augment:
            self.symmetries = Symmetries(self.crop, store.spacing, self.periodic, self._velocity)
            self.notes.append(
                f"Augmentation: {8 * len(self.symmetries.orders)} symmetries, and shifts on {sum(self.periodic)} axes."
            )
        if recipe.model.periodic and not all(self.periodic):
            names = ", ".join(name for name, wraps in zip("zyx", self.periodic, strict=True) if not wraps)
            self.notes.append(f"Periodic padding is off along {names}, where the training cubes do not wrap.")

    def _spectrum(self) -> list[list[float]] | None:
        recipe, store = self.recipe, self.store
        if recipe.refine.noise == "data" or (recipe.refine.noise == "power" and recipe.refine.beta is None):
            frames = [
                self._frames(start, 1)[0, self._velocity or slice(None)] for start in self._fitting(_FITTING_WINDOWS)
            ]
            spectra = [torch.stack(energy_spectrum(frame, store.spacing, store.periodic)) for frame in frames]
            return torch.stack(spectra).mean(0).tolist()
        return None

    def _fitting(self, most: int) -> list[int]:
        return _spread(self.starts, most)

    def _frames(self, start: int, count: int) -> Tensor:
        return torch.from_numpy(self.store.read(start, start + count, self.region))

    def _prior_applies(self, device: torch.device) -> bool:
        store, network = self.store, self.recipe.model
        if len(self._velocity) < 3 or not all(store.periodic) or store.dt is None or min(self.space) < 8:
            self.notes.append("The solver prior is off: it needs u, v and w in a box that is periodic on every axis.")
            return False
        starts = [start + network.history - 1 for start in self._fitting(4)[1:3] or self._fitting(1)]
        windows = [self._frames(start, network.horizon + 1)[:, self._velocity] for start in starts]
        self._closure, error = fit_closure([window.to(device) for window in windows], store.spacing, store.dt)
        if error < 1:
            self.notes.append(
                f"Solver prior: viscosity {self._closure.viscosity:.3g}, upkeep of the largest shells "
                f"{np.round(self._closure.upkeep, 2).tolist()}, {error**0.5:.2f} of persistence's velocity error."
            )
        else:
            self.notes.append(
                "The solver prior is off: it is no better than persistence. Check the store's dt and spacing."
            )
        return error < 1

    def create(self, start: FirstStart) -> Refiner:
        fitted = Fitted(prior=self.recipe.model.prior and self._prior_applies(start.device), spectrum=self._spectrum())
        model = Refiner(self.recipe, DataDescription.of(self.store).model_copy(update={"space": self.space}), fitted)
        statistics = self.store.statistics()
        model.set_statistics(*(self.symmetries.shared_statistics(*statistics) if self.symmetries else statistics))
        if model.has_prior:
            model.closure.copy_(torch.tensor([self._closure.viscosity, *self._closure.upkeep]))
        if self.recipe.model.residual:
            self._fit_scales(model)
        return model

    def _fit_scales(self, model: Refiner) -> None:
        """The root mean square of the change over each lag, and of the base's error at each lead."""
        changes, errors = [], []
        for start in self._fitting(_FITTING_WINDOWS):
            window = model.standardise(self._frames(start, self.recipe.window(1)))
            last, target = window[model.history - 1 : model.history], window[model.history :]
            changes.append((window[1 : len(model.lag_scale) + 1] - window[0]).square().mean((2, 3, 4)))
            errors.append((target - (model.solved(last)[0] if model.has_prior else last)).square().mean((2, 3, 4)))
        for buffer, squares in ((model.lag_scale, changes), (model.scale, errors)):
            mean = torch.stack(squares).mean(0)
            if self.symmetries:
                mean[:, self._velocity] = mean[:, self._velocity].mean(1, keepdim=True)
            buffer.copy_(mean.sqrt().clamp_min(1e-4).view_as(buffer))

    def estimate(self, model: Refiner, itemsize: int) -> Cost:
        flops, values = model.net.cost(self.crop)
        # Windows ahead in the feed, their noise, and the float32 copies on the way in and out.
        frames = 4 * self.recipe.window(self.recipe.data.rounds) + 6 * model.horizon
        fields = 4 * frames * len(self.store.channels) * int(np.prod(self.crop))
        fields += model.has_prior * SOLVER_BYTES_PER_POINT * FINER**3 * int(np.prod(self.space))
        return Cost(3 * flops, {kind: count * itemsize + fields for kind, count in values.items()})

    def set_recomputation(self, model: Refiner, kind: str) -> None:
        model.net.recompute = kind  # type: ignore[assignment]

    def prepare(self, model: Refiner, resources: Resources) -> None:
        for module in model.modules():
            if self.recipe.engine.compile and isinstance(module, Norm):
                module.fuse()
        self._room = resources.cache_bytes // 2 if model.has_prior else 0
        self._solutions: dict[int, Tensor] = {}
        self._loader = Loader(
            self.store, "train", resources.cache_bytes - self._room, model.statistics(), resources.threads
        )

    def batch(self, step: int, slots: range) -> Batch:
        recipe = self.recipe
        starts = self.starts[shuffled(recipe.seed, step, slots, recipe.train.batch, len(self.starts))]
        samples = [self._sample(step, slot, start) for slot, start in zip(slots, starts.tolist(), strict=True)]
        stacked = {name: [np.asarray(sample[name]) for sample in samples] for name in samples[0]}
        return {name: torch.from_numpy(v[0][None] if len(v) == 1 else np.stack(v)) for name, v in stacked.items()}

    def _sample(self, step: int, slot: int, start: int) -> dict[str, Any]:
        recipe, random = self.recipe, generator(self.recipe.seed, "sample", step, slot)
        level = random.choice(recipe.refine.levels + 1, p=recipe.refine.level_odds())
        corner = random.integers(np.subtract(self.space, self.crop) + 1)
        sample = {"level": level, "tau": np.float32(random.random()), "corner": corner, "start": start}
        # Drawn once per step, so that every sample of a step is as long as the others.
        rounds = generator(recipe.seed, "rounds", step).integers(recipe.data.rounds).item() + 1
        crop = [slice(a, a + n) for a, n in zip(corner, self.crop, strict=True)]
        sample["window"] = self._loader.window(start, recipe.window(rounds), crop)
        if self.symmetries:
            sample["symmetry"] = self.symmetries.draw(random)
        if recipe.refine.levels:
            shape = (recipe.model.horizon, len(self.store.channels), *self.crop)
            sample["noise"] = random.standard_normal(shape, np.float32) if level else np.zeros(shape, np.float32)
        return sample

    def loss(self, model: Refiner, batch: Batch) -> dict[str, Tensor]:
        context, target = self._pair(model, batch)
        level, estimate = batch["level"], torch.zeros_like(target)
        if "noise" in batch:
            refining = (level > 0).view(-1, 1, 1, 1, 1, 1)
            sigma = target.new_tensor([1, *model.sigmas])[level].view_as(refining)
            offset = sigma * model.noise(batch["noise"])
            if self.recipe.refine.own_errors and refining.any():
                with torch.no_grad():
                    offset += model.base_forecast(context, self.periodic) - target
            estimate = torch.where(refining, target + (1 - batch["tau"].view_as(sigma)) * offset, estimate)
            target = torch.where(refining, -offset / sigma, target)
        error = model(estimate, context, level, self.periodic) - target
        return {"loss": error.square().mean() * error.shape[1] * error.shape[2]}

    def _pair(self, model: Refiner, batch: Batch) -> tuple[Context, Tensor]:
        """The context and the target in the working space. A longer window starts with the model's own rounds."""
        window, solved = batch["window"], None
        if model.has_prior:
            places = zip(batch["start"].tolist(), batch["corner"].tolist(), strict=True)
            solved = torch.stack([self._solved(model, start, corner) for start, corner in places])
        if self.symmetries:
            window = torch.stack(list(map(self.symmetries.apply, window, batch["symmetry"].tolist())))
            if solved is not None:
                solved = torch.stack(list(map(self.symmetries.apply, solved, batch["symmetry"].tolist())))
        history = window[:, : model.history]
        with torch.no_grad():
            context = model.context(history, solved)
            for _ in range((window.shape[1] - model.history) // model.horizon - 1):
                coming = model.standard(model.base_forecast(context, self.periodic), context)
                history = torch.cat([history, coming], 1)[:, -model.history :]
                context = model.context(history)
        return context, model.working(window[:, -model.horizon :], context)

    def _solved(self, model: Refiner, start: int, corner: list[int]) -> Tensor:
        """The solver's forecast for a window, cropped. The solver shares every symmetry, so it runs once per window."""
        solved = self._solutions.get(start)
        if solved is None:
            last = self._loader.window(start + model.history - 1, 1)
            solved = model.solved(model.tensor(last))[0].cpu()
            if solved.nbytes * (len(self._solutions) + 1) <= self._room:
                self._solutions[start] = solved
        crop: Any = (..., *map(slice, corner, np.add(corner, self.crop)))
        return solved[crop].to(model.mean.device)

    def validate(self, model: Refiner, item: int) -> dict[str, float]:
        """The mean squared error of one round on a whole held-out cube, in physical units."""
        window = model.tensor(self._frames(self._held_out[item], self.recipe.window(1)))[None]
        rounds = model.rollout(window[:, : model.history], generator(self.recipe.seed, "validation", item))
        return {"mse": (next(rounds) - window[:, model.history :]).square().mean().item()}
