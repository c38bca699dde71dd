"""VTV-FM's recipe. docs/vtvfm.md describes each field."""

from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from datastore import InputError, Store
from datastore.common.settings import Settings
from hpc.engine.config import Recipe

SamplerName = Literal["euler", "heun", "taylor2", "verlet", "dopri5", "multistep"]
#: Sizes far beyond any in use, so that a slip of the keyboard is refused before it fills the memory.
_MOST_CHANNELS, _MOST_WEIGHTS = 4096, 4 * 10**9
#: A set of fewer points than this is learned by heart, unless they get this jitter, in standard deviations.
_FEW_POINTS, _JITTER = 1000, 0.03


class Network(Settings):
    """The `model` section."""

    width: int = Field(128, ge=2, le=_MOST_CHANNELS, multiple_of=2)
    precondition: bool = True
    #: For point sets.
    depth: int = Field(3, ge=1, le=64)
    features: int = Field(32, ge=0, le=_MOST_CHANNELS)
    #: For images and snapshots.
    multipliers: list[PositiveInt] = Field(default=[1, 2, 2, 2], min_length=1, max_length=8)
    blocks: int = Field(2, ge=1, le=32)
    groups: PositiveInt = 32
    attention: list[PositiveInt] = Field(default=[16])
    head_channels: PositiveInt = 64
    dropout: float = Field(0.0, ge=0, lt=1)
    conditional: bool = False

    def unet_weights(self) -> int:
        """At least this many: each level has 2·blocks + 1 blocks, of two 3×3 convolutions."""
        return sum((2 * self.blocks + 1) * 2 * 9 * (self.width * multiplier) ** 2 for multiplier in self.multipliers)


class Bridge(Settings):
    """The `bridge` section: the paths from noise to data, and how their ends are paired."""

    duration: PositiveFloat = 1.0
    sigma_v: PositiveFloat = 1.0
    pairing: Literal["sinkhorn", "exact", "independent"] = "sinkhorn"
    epsilon: PositiveFloat = 0.3
    block: int = Field(256, ge=1, le=8192)


class LossTerms(Settings):
    """The `objective` section: which terms the loss has, and their weights."""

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
    """The `data` section."""

    flip: bool = False
    jitter: NonNegativeFloat | None = None


class Evaluate(Settings):
    """The `evaluate` section, which also sets up sampling."""

    sampler: SamplerName | Literal["all"] = "multistep"
    steps: int = Field(40, ge=1, le=100_000)
    tolerance: PositiveFloat = 1e-5
    samples: int | None = Field(None, ge=2, le=1_000_000)
    draws: int | None = Field(None, ge=1, le=10_000)
    label: NonNegativeInt | None = None
    fid_network: str | None = None
    fid_statistics: str | None = None
    seed: NonNegativeInt = 0

    def samplers(self) -> tuple[str, ...]:
        """The names that `sampler` stands for."""
        return get_args(SamplerName) if self.sampler == "all" else (self.sampler,)


def refuse_masked(store: Store) -> None:
    """A sample is a whole point or field, so there is nothing to learn from, or compare with, a part of one."""
    if store.meta.masked:
        raise InputError(f"{store.path} is masked: it has missing values, and VTV-FM takes only complete samples")


class Config(Recipe):
    """A whole VTV-FM recipe."""

    model: Network = Network()
    bridge: Bridge = Bridge()
    objective: LossTerms = LossTerms()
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
        refuse_masked(store)
        if len(store.space) not in (0, 2):
            raise InputError(f"{store.path} has a grid of {store.space}, and VTV-FM takes only 2D fields")
        if "tangent" in store.roles and store.roles[1:] != ["tangent"]:
            raise InputError(f"{store.path} must have the snapshot as its first channel, and its tangent as the other")
        if store.space and network.unet_weights() > _MOST_WEIGHTS:
            raise InputError(f"model.width, model.multipliers and model.blocks make over {_MOST_WEIGHTS:,} weights")
        if store.space and network.width % network.groups:
            raise InputError(f"model.width={network.width} must be a multiple of model.groups={network.groups}")
        if network.conditional and not store.meta.classes:
            raise InputError(f"model.conditional needs labels, and {store.path} has none")
        if self.data.flip and store.kind != "images":
            raise InputError(f"data.flip is for images, and {store.path} holds {store.kind}")
        return super().samples(store)

    def check_files(self) -> None:
        if not self.evaluate.fid_network:
            return
        for file in (self.evaluate.fid_network, self.evaluate.fid_statistics):
            if not Path(str(file)).is_file():
                raise InputError(
                    f"FID needs {file}. Run `eddyline data fetch fid fid` where there is a network, or set "
                    "evaluate.fid_network=null to score without it."
                )

    def default_split(self, store: Store) -> str:
        return "test" if store.meta.splits.get("test") else "train"

    def jitter(self, store: Store) -> float:
        """Noise for a point set, in standard deviations."""
        if self.data.jitter is not None:
            return self.data.jitter
        return _JITTER if store.kind == "points" and len(store) < _FEW_POINTS else 0.0
