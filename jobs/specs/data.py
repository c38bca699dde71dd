"""The jobs of `eddyline data`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from datastore import InputError, Store
from datastore.common.errors import Stopped
from datastore.convert.selection import Options
from datastore.format import splits
from hpc.engine.stop import Stop
from jobs import output
from jobs.launch import environment, limits
from jobs.specs.base import Job, Overrides, Place, Result, ResultT, Upstream, require_one_process
from jobs.specs.stores import COMPUTED_AGAIN, StoreSummary, write_store

if TYPE_CHECKING:
    from datastore.convert.writer import Origin


class ConvertJob(Job[StoreSummary]):
    """Converts files into a store, or continues or repairs that conversion."""

    command, positional, output_field = "data convert", ("sources", "store"), "store"
    uses_ranks = resumable = True

    sources: list[Place] = Field(min_length=1)
    store: Place
    #: What to take from the sources, and what they do not say themselves. A dictionary will do.
    options: Options = Field(default=Options())
    shard_mb: float | None = Field(None, ge=0.001, le=4096)
    compress: bool = False
    overwrite: bool = False

    def inputs(self) -> list[Path]:
        return self.sources

    def _origin(self) -> "Origin":
        from datastore.convert.readers import Files

        return Files(self.sources, self.options)

    def _check(self, ranks: int, upstream: Upstream) -> None:
        from datastore.convert.readers import Files
        from datastore.convert.writer import check_target
        from hpc.engine.request import require

        if ranks > 1:
            require("mpi4py", "mpi", "converting on several tasks")
        if upstream.makes(*self.sources):
            return
        origin = Files(self.sources, self.options)
        check_target(origin, self.store, self.overwrite)
        if not origin.packed():  # unpacking is work for a compute node
            with tempfile.TemporaryDirectory() as scratch:
                origin.open(Path(scratch))

    def _work(self, stop: Stop) -> StoreSummary:
        shard_bytes = int(self.shard_mb * 2**20) if self.shard_mb else None
        return write_store(
            self._origin(), self.store, stop, overwrite=self.overwrite, compress=self.compress, shard_bytes=shard_bytes
        )

    def _command_line_values(self) -> dict[str, Any]:
        values = super()._command_line_values()
        for name, value in values.pop("options", {}).items():
            values[name] = ",".join(map(str, value)) if isinstance(value, list) and name != "var" else value
        return values


class ConvertArrayJob(ConvertJob):
    """Converts an xarray object, an array or a tensor. Its values live in this process, so it cannot be saved."""

    sources: list[Place] = Field(default=[], max_length=0)
    values: Any = Field(exclude=True, repr=False)

    def _origin(self) -> "Origin":
        from datastore.convert.readers.memory import Memory

        return Memory(self.values, self.options)


class SimulateJob(Job[StoreSummary]):
    """Simulates a flow into a store."""

    command, positional, output_field = "data simulate", ("flow", "store", "overrides"), "store"
    uses_gpu = resumable = True

    flow: str
    store: Place
    overrides: Overrides = Field(default={})
    overwrite: bool = False

    def takes_setting(self, key: str) -> bool:
        from datastore.physics.simulation import flow_class

        return key in flow_class(self.flow).model_fields

    def _check(self, ranks: int, upstream: Upstream) -> None:
        from datastore.convert.writer import check_target
        from datastore.physics.simulation import simulation

        check_target(simulation(self.flow, self.overrides), self.store, self.overwrite)

    def _work(self, stop: Stop) -> StoreSummary:
        require_one_process(self.command)
        from datastore.physics.simulation import simulation

        settings = dict(self.overrides)
        if limits.gpus_allocated() and settings.get("device", "auto") == "auto":
            settings["device"] = "cuda"  # so that a GPU without a driver is refused, and not left idle
        return write_store(simulation(self.flow, settings), self.store, stop, overwrite=self.overwrite)

    def _advice(self, stopped: Stopped) -> str:
        return COMPUTED_AGAIN


class _StoreJob(Job[ResultT]):
    """A job that reads one store."""

    positional: ClassVar[tuple[str, ...]] = ("store",)

    store: Place

    def inputs(self) -> list[Path]:
        return [self.store]

    def _check(self, ranks: int, upstream: Upstream) -> None:
        if not upstream.makes(self.store):
            Store(self.store)


class InfoJob(_StoreJob[StoreSummary]):
    """Describes a store."""

    command = "data info"

    def _work(self, stop: Stop) -> StoreSummary:
        return StoreSummary.of(Store(self.store))


class Verified(Result):
    """Each bad shard, as {"shard": its file, "problem": what is wrong}."""

    store: Path
    shards: int
    faults: list[dict[str, str]]

    def text(self) -> str:
        return output.table(self.faults) if self.faults else f"All {self.shards} shards are intact."

    def failure(self) -> str | None:
        if not self.faults:
            return None
        advice = "Run the command that made the store again to repair them."
        return f"{len(self.faults)} of {self.shards} shards are bad. {advice}"


class VerifyJob(_StoreJob[Verified]):
    """Checks every shard against its checksum."""

    command = "data verify"

    def _work(self, stop: Stop) -> Verified:
        from datastore.format.verify import faults

        store = Store(self.store)
        found = [{"shard": str(fault.file), "problem": fault.problem} for fault in faults(store, environment.threads())]
        return Verified(store=self.store, shards=sum(array.shards for array in store.arrays.values()), faults=found)


class NewSplits(Result):
    """The frames in each split, and each channel's statistics over the training split."""

    store: Path
    splits: dict[str, int]
    split_origin: str
    mean: list[float] | None
    std: list[float] | None


class SplitJob(_StoreJob[NewSplits]):
    """Sets a store's splits: by `fractions`, by the trajectories in `val` and `test`, or from FlowRefiner's `file`."""

    command = "data split"

    fractions: str | None = None
    val: list[str] = Field(default=[])
    test: list[str] = Field(default=[])
    file: Place | None = None

    def model_post_init(self, _: Any) -> None:
        if [bool(self.fractions), bool(self.val or self.test), bool(self.file)].count(True) != 1:
            raise InputError("give one of --fractions, --val and --test, or --file")

    def inputs(self) -> list[Path]:
        return [self.store, self.file] if self.file else [self.store]

    def updates(self) -> list[Path]:
        return [self.store]

    def _work(self, stop: Stop) -> NewSplits:
        store = Store(self.store)
        if self.fractions:
            store.split_by_fractions(self.fractions)
        elif self.file:
            if (time := store.per_frame("time")) is None:
                raise InputError(
                    f"{self.store} holds {store.kind}, which have no times for FlowRefiner's split file to name"
                )
            listed = splits.from_flowrefiner(self.file, time, store.trajectories)
            store.set_splits(listed, f"FlowRefiner's file {self.file.name}")
        else:
            origin = f"by trajectory; val: {' '.join(self.val) or 'none'}; test: {' '.join(self.test) or 'none'}"
            store.set_splits(splits.by_parameter(store.meta.trajectories, self.val, self.test), origin)
        return NewSplits.model_validate(StoreSummary.of(store), from_attributes=True)


class Exported(Result):
    """The folder of an export, or its one NetCDF file, and the number of files."""

    folder: Path
    files: int


class ExportStoreJob(_StoreJob[Exported]):
    """Writes a store in a format that other tools read."""

    command, positional, output_field = "data export", ("store", "out"), "out"

    out: Place
    format: Literal["npy", "netcdf", "vtk"] | None = None
    layout: Literal["fit", "tgv"] | None = None

    def _work(self, stop: Stop) -> Exported:
        from datastore.export import export

        chosen = self.format or ("netcdf" if self.out.suffix.lower() == ".nc" else "npy")
        return Exported(folder=self.out, files=export(Store(self.store), self.out, chosen, self.layout))


class Plotted(Result):
    """The picture's file."""

    plot: Path

    def text(self) -> str:
        return str(self.plot)


class PlotJob(_StoreJob[Plotted]):
    """Draws slices and spectra, an image grid or a scatter, as fits the store."""

    command = "data plot"

    out: Place | None = None
    frame: NonNegativeInt | None = None

    def outputs(self) -> list[Path]:
        return [self.out] if self.out else []

    def _work(self, stop: Stop) -> Plotted:
        from datastore.plot import save

        return Plotted(plot=save(Store(self.store), self.out, self.frame))


class Fetched(Result):
    """The SHA-256 of each file, by its path."""

    files: dict[str, str]
    notes: list[str]

    def text(self) -> str:
        return "\n".join(f"{digest}  {path}" for path, digest in self.files.items())


class FetchJob(Job[Fetched]):
    """Downloads the public files that a folder lacks."""

    command, positional = "data fetch", ("name", "folder")

    name: Literal["cifar10", "datasaurus", "fid"]
    folder: Place
    mirror: str | None = None

    def updates(self) -> list[Path]:
        return [self.folder]

    def _work(self, stop: Stop) -> Fetched:
        from datastore.convert.fetch import REMOTES, fetch

        unchecked = [remote.name for remote in REMOTES[self.name] if not remote.checksum]
        notes = [f"{name} has no published checksum; its SHA-256 is shown." for name in unchecked]
        return Fetched(files=fetch(REMOTES[self.name], self.folder, self.mirror), notes=notes)
