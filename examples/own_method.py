"""A method of our own, which removes noise from a frame: python own_method.py STORE RUN"""

import sys

import numpy as np
import torch

import eddyline


class Config(eddyline.Recipe):
    noise: float = 0.3


class Denoiser(eddyline.Model):
    def __init__(self, data: eddyline.DataDescription) -> None:
        super().__init__(data)
        convolution = torch.nn.Conv3d if len(data.space) == 3 else torch.nn.Conv2d
        self.filter = convolution(len(data.channels), len(data.channels), 3, padding=1)

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        return self.filter(noisy)


class Denoising(eddyline.Task[Config, Denoiser]):
    def create(self, start: eddyline.FirstStart) -> Denoiser:
        return Denoiser(eddyline.DataDescription.of(self.store))

    def batch(self, step: int, slots: range) -> eddyline.Batch:
        clean, noisy = [], []
        for slot in slots:  # drawn from (seed, step, slot) alone, so that any number of ranks trains alike
            random = np.random.default_rng([self.recipe.seed, step, slot])
            frame = random.choice(self.store.windows("train", 1))
            clean.append(self.store.read(frame, frame + 1)[0])
            noisy.append(clean[-1] + self.recipe.noise * random.standard_normal(clean[-1].shape, np.float32))
        return {"clean": torch.from_numpy(np.stack(clean)), "noisy": torch.from_numpy(np.stack(noisy))}

    def loss(self, model: Denoiser, batch: eddyline.Batch) -> dict[str, torch.Tensor]:
        return {"loss": (model(batch["noisy"]) - batch["clean"]).square().mean()}


class DenoisingMethod(eddyline.Method[Config]):
    recipe = Config

    def task(self, recipe: Config, store: eddyline.Store) -> Denoising:
        return Denoising(recipe, store)

    def model(self, recipe: Config, data: eddyline.DataDescription, fitted: object) -> Denoiser:
        return Denoiser(data)


METHOD = DenoisingMethod()

if __name__ == "__main__":
    recipe = {"method": "own_method:METHOD", "train": {"steps": 100, "batch": 4, "lr": 1e-2}}
    print(eddyline.load(eddyline.train(recipe, sys.argv[1], sys.argv[2])))
