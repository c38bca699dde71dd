"""VTV-FM's recipe. docs/vtvfm.md describes each field."""

from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from datastore import InputError, Store
from datastore.common.settings import Settings
from hpc.engine.config import Recipe

Sampler = Literal["euler", "heun", "taylor2", "verlet", "dopri5", "multistep"]


class Network(Settings):
    width: int = Field(128, ge=2, multiple_of=2)
    precondition: bool = True
    #: For point sets.
    depth: PositiveInt = 3
    features: NonNegativeInt = 32
    #: For images and snapshots.
    multipliers: list[PositiveInt] = Field(default=[1, 2, 2, 2], min_length=1, max_length=8)
    blocks: PositiveInt = 2
    groups: PositiveInt = 32
    attention: list[PositiveInt] = Field(default=[16])
    head_channels: PositiveInt = 64
    dropout: float = Field(0.0, ge=0, lt=1)
    conditional: bool = False


class Bridge(Settings):
    duration: PositiveFloat = 1.0
    sigma_v: PositiveFloat = 1.0
    pairing: Literal["sinkhorn", "exact", "independent"] = "sinkhorn"
    epsilon: PositiveFloat = 0.3
    block: int = Field(256, ge=1, le=8192)


class Objective(Settings):
    preset: Literal["acc", "acc_cons", "acc_adm", "full"] = "full"
    va: NonNegativeFloat = 0.1
    xv: NonNegativeFloat = 0.1
    adm: NonNegativeFloat = 0.001
    gap: float = Field(0.02, gt=0, le=0.5)
    probe_every: PositiveInt = 16

    def weights(self) -> dict[str, float]:
        """The terms beside L_acc that count."""
        names = {"acc": (), "acc_cons": ("va", "xv"), "acc_adm": ("adm",), "full": ("va", "xv", "adm")}[self.preset]
        return {name: getattr(self, name) for name in names if getattr(self, name)}


class Data(Settings):
    flip: bool = False
    jitter: NonNegativeFloat | None = None


class Evaluate(Settings):
    sampler: Sampler | Literal["all"] = "multistep"
    steps: PositiveInt = 40
    tolerance: PositiveFloat = 1e-5
    samples: int | None = Field(None, ge=2, le=1_000_000)
    draws: PositiveInt | None = None
    label: NonNegativeInt | None = None
    fid_network: str | None = None
    fid_statistics: str | None = None
    seed: NonNegativeInt = 0

    def samplers(self) -> tuple[str, ...]:
        return get_args(Sampler) if self.sampler == "all" else (self.sampler,)


class Config(Recipe):
    model: Network = Network()
    bridge: Bridge = Bridge()
    objective: Objective = Objective()
    data: Data = Data()
    evaluate: Evaluate = Evaluate()

    @model_validator(mode="after")
    def _fid_needs_both(self) -> Self:
        if self.evaluate.fid_network and not self.evaluate.fid_statistics:
            raise ValueError("evaluate.fid_network needs evaluate.fid_statistics too")
        return self

    def samples(self, store: Store) -> int:
        network = self.model
        if store.kind not in ("points", "images", "snapshots"):
            raise InputError(f"{store.path} holds {store.kind}, and VTV-FM trains on points, images or snapshots")
        if store.kind == "snapshots" and store.roles[0] == "tangent":
            raise InputError(f"{store.path} must have the snapshot as its first channel")
        if store.space and network.width % network.groups:
            raise InputError(f"model.width={network.width} must be a multiple of model.groups={network.groups}")
        if network.conditional and not store.attrs["classes"]:
            raise InputError(f"model.conditional needs labels, and {store.path} has none")
        if self.data.flip and store.kind != "images":
            raise InputError(f"data.flip is for images, and {store.path} holds {store.kind}")
        if not (count := len(store.windows("train", 1))):
            raise InputError(f"{store.path} has too few frames: none is in its train split")
        return count

    def check_files(self) -> None:
        for file in (self.evaluate.fid_network, self.evaluate.fid_statistics) if self.evaluate.fid_network else ():
            if not Path(str(file)).is_file():
                raise InputError(
                    f"FID needs {file}. Run `eddyline data fetch fid fid` where there is a network, or set "
                    "evaluate.fid_network=null to score without it."
                )

    def default_split(self, store: Store) -> str:
        return "test" if store.attrs["splits"].get("test") else "train"

    def jitter(self, store: Store) -> float:
        """Noise for a point set, in standard deviations. Without it, a few points are simply learned by heart."""
        if self.data.jitter is not None:
            return self.data.jitter
        return 0.03 if store.kind == "points" and len(store) < 1000 else 0.0
