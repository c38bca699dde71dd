"""Writing a store, and describing one: what the jobs that make stores share."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from datastore import Store
from datastore.common.communicator import Communicator
from datastore.common.progress import Progress
from datastore.format.splits import starts
from hpc.engine.stop import Stop
from jobs import output
from jobs.launch import environment
from jobs.specs.base import Result

if TYPE_CHECKING:
    from datastore.convert.writer import Origin

_LISTED_TRAJECTORIES = 100
#: The advice after a stopped simulation or forecast.
COMPUTED_AGAIN = "Each frame follows from the last, so the same command will compute them all again."


class StoreSummary(Result):
    """What `data info` shows. Lists follow the channels, or the space axes in the store's order."""

    store: Path
    kind: str
    source: str
    frames: int
    channels: list[str]
    #: The channels that are components of each vector or tensor.
    groups: dict[str, list[str]]
    units: dict[str, str]
    constants: list[str]
    masked: bool
    grid: list[int]
    dtype: str
    spacing: list[float]
    periodic: list[bool]
    #: The names of the axes that have uneven points, and of the sides that have a wall, such as "y-" and "y+".
    stretched: list[str]
    walls: list[str]
    transposition: list[int] | None
    dt: float | None
    classes: list[str] | None
    parameters: dict[str, Any]
    #: The number of frames in each.
    splits: dict[str, int]
    split_origin: str
    #: Over the training split.
    mean: list[float] | None
    std: list[float] | None
    shards: int
    compressed: bool
    #: Of the values, before any compression.
    megabytes: float
    #: Each has "frames": [start, stop], and its parameters.
    trajectories: list[dict[str, Any]]
    notes: list[str]
    #: By the command that gave this summary.
    shards_written: int | None = None

    @classmethod
    def of(cls, store: Store) -> Self:
        """Reads nothing but the store's metadata."""
        meta, groups = store.meta, dict[str, list[str]]()
        for channel in meta.channels:
            if channel.group:
                groups.setdefault(channel.group, []).append(channel.name)
        units = {part.name: part.unit for part in meta.channels + meta.constants}
        units |= {axis.name: axis.unit for axis in meta.axes} | {"time": meta.time_unit}
        return cls(
            store=store.path,
            kind=meta.kind,
            source=meta.provenance.format,
            frames=len(store),
            channels=store.channels,
            groups=groups,
            units={name: unit for name, unit in units.items() if unit},
            constants=[channel.name for channel in meta.constants],
            masked=meta.masked,
            grid=list(store.space),
            dtype=store.fields.dtype.name,
            spacing=store.spacing,
            periodic=store.periodic,
            stretched=[axis.name for axis in meta.axes if axis.stretched],
            walls=[axis.name + side for axis in meta.axes for side, wall in zip("-+", axis.walls, strict=True) if wall],
            transposition=meta.transposition,
            dt=meta.dt,
            classes=meta.classes,
            parameters=meta.parameters,
            splits={name: len(starts(store.split(name), 1)) for name in meta.splits},
            split_origin=meta.split_origin,
            mean=meta.statistics.mean if meta.statistics else None,
            std=meta.statistics.std if meta.statistics else None,
            shards=store.fields.shards,
            compressed=store.fields.compressed,
            megabytes=round(len(store) * store.fields.frame_bytes / 1e6, 1),
            trajectories=[{"frames": [run.start, run.stop], **run.parameters} for run in meta.trajectories],
            notes=meta.provenance.notes,
        )

    def text(self) -> str:
        """The fields that say something, and a table if there are several trajectories."""
        values = self.model_dump(mode="json", exclude={"notes", "trajectories"})
        text = output.fields({k: v for k, v in values.items() if v is not False and v not in (None, [], {})})
        if len(self.trajectories) < 2:
            return text
        listed = enumerate(self.trajectories[:_LISTED_TRAJECTORIES])
        rows = [{"trajectory": index, **run, "frames": "{}:{}".format(*run["frames"])} for index, run in listed]
        more = "\n..." if len(self.trajectories) > len(rows) else ""
        return f"{text}\n\n{output.table(rows)}{more}"


def write_store(
    origin: "Origin", path: Path, stop: Stop, *, overwrite: bool, compress: bool = False, shard_bytes: int | None = None
) -> StoreSummary:
    """Creates, continues or repairs a store, together with the launcher's other ranks."""
    from datastore.convert import writer

    with ExitStack() as stack:
        team = _team(stack)
        progress = stack.enter_context(Progress("frames", team.rank == 0))
        options = writer.WriteOptions(
            team=team,
            threads=environment.threads(),
            overwrite=overwrite,
            shard_bytes=shard_bytes,
            compress=compress,
            progress=progress.update,
            stop=stop.reason,
        )
        written = writer.write(origin, path, options)
    summary = StoreSummary.of(Store(path))
    return summary.model_copy(update={"shards_written": written.shards, "notes": summary.notes + written.notes})


def _team(stack: ExitStack) -> Communicator:
    """Ranks from torchrun talk through torch, and all others through MPI."""
    launcher = environment.launcher()
    if launcher.kind != "torch" or launcher.size == 1:
        return environment.mpi_world()
    from hpc.engine.config import Engine
    from hpc.engine.process_group import ProcessGroup

    return stack.enter_context(ProcessGroup(environment.rendezvous(), Engine(device="cpu")))
