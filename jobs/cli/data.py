"""eddyline data ..."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from datastore import InputError, Store
from datastore.common.errors import Failure
from hpc.engine.stop import Stop
from jobs import launch
from jobs.cli.options import Json, Overrides, Overwrite, StorePath
from jobs.output import emit, fields, table

app = Typer(help="Make, check and look at stores.", no_args_is_help=True, rich_markup_mode=None)

_LISTED_TRAJECTORIES = 100


def files_from(params: dict[str, Any]) -> Any:
    """The origin that the arguments of `convert` describe."""
    from datastore.convert.readers import Files
    from datastore.convert.selection import Options

    given = {key: params[key] for key in Options.model_fields if params.get(key) is not None}
    given |= {
        key: [part.strip() for part in given[key].split(",")]
        for key in ("channels", "stride", "spacing")
        if key in given
    }
    return Files(list(map(Path, params["sources"])), Options.parse(given, "options"))


def write_store(origin: Any, store: Path, stop: Stop, overwrite: bool, as_json: bool, shard_mb: float = 128) -> None:
    from datastore.common.progress import Progress
    from datastore.convert import writer

    team = launch.team()
    with Progress("frames", team.rank == 0) as progress:
        job = writer.Job(team, launch.threads(), overwrite, int(shard_mb * 2**20), progress.update, stop.reason)
        done = writer.write(origin, store, job)
    if team.rank == 0:
        result = summary(Store(store))
        _show(result | {"shards_written": done["written"], "notes": result["notes"] + done["notes"]}, as_json)


def summary(store: Store) -> dict[str, Any]:
    from datastore.format.splits import starts

    attrs = store.attrs
    result = {
        "store": str(store.path),
        "kind": store.kind,
        "source": attrs["provenance"]["format"],
        "frames": len(store),
    }
    result |= {"channels": store.channels, "grid": list(store.space), "dtype": store.fields.dtype.name}
    result |= {key: attrs[key] for key in ("spacing", "periodic", "transposition", "dt", "classes", "parameters")}
    result["splits"] = {name: len(starts(store.split(name), 1)) for name in attrs["splits"]}
    result |= {"split_origin": attrs["split_origin"], **(attrs["statistics"] or {})}
    result |= {"shards": store.fields.shards, "megabytes": round(len(store) * store.fields.frame_bytes / 1e6, 1)}
    return result | {"trajectories": attrs["trajectories"], "notes": attrs["provenance"]["notes"]}


def _show(result: dict[str, Any], as_json: bool) -> None:
    runs = result["trajectories"]
    text = fields({k: v for k, v in result.items() if k not in ("notes", "trajectories") and v not in (None, [], {})})
    if len(runs) > 1:
        rows = [{"trajectory": i, **run, "frames": "{}:{}".format(*run["frames"])} for i, run in enumerate(runs)]
        text += "\n\n" + table(rows[:_LISTED_TRAJECTORIES]) + "\n..." * (len(rows) > _LISTED_TRAJECTORIES)
    emit(result, as_json, text)


@app.command()
def convert(
    sources: Annotated[list[Path], Argument(metavar="SOURCE...", help="Files, folders or .tar.gz archives.")],
    store: StorePath,
    channels: Annotated[str | None, Option(help="Channels or columns to keep, such as u,v,w.")] = None,
    frames: Annotated[str | None, Option(help="START:STOP[:STEP] of the frames; of each run, for RealPDE.")] = None,
    crop: Annotated[str | None, Option(help="START:STOP for each axis, in the order z,y,x.")] = None,
    stride: Annotated[str | None, Option(help="Keep every N-th point; one number, or one for each axis.")] = None,
    dt: Annotated[float | None, Option(help="Time per frame, or per step number where files are numbered.")] = None,
    spacing: Annotated[str | None, Option(help="The source's grid spacing; one number, or z,y,x.")] = None,
    axes: Annotated[str | None, Option(help="The axis order of .npy cubes, such as xyz. [default: measured]")] = None,
    periodic: Annotated[str | None, Option(help="The axes that wrap, such as xy, or none. [default: measured]")] = None,
    split_gaps: Annotated[
        bool, Option("--split-gaps", help="Start a new trajectory where frames are missing.")
    ] = False,
    dataset: Annotated[str | None, Option(help="The rows to keep, by a table's dataset column.")] = None,
    decimal: Annotated[str | None, Option(help="A table's decimal mark, where it is ambiguous.")] = None,
    shard_mb: Annotated[float, Option(min=0.001, max=4096, help="The size of a shard in MiB.")] = 128,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Convert files into a store. Run it again to continue or repair one. Also runs under mpiexec or srun."""
    params, stop = dict(locals()), launch.stop_flag()
    write_store(files_from(params), store, stop, overwrite, as_json, shard_mb)


@app.command()
def simulate(
    flow: Annotated[str, Argument(metavar="fit|tgv|ns2d|ks2d|points|wake")],
    store: StorePath,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Simulate a flow into a store."""
    stop = launch.stop_flag()
    launch.single("data simulate")
    from datastore.physics.simulation import simulation
    from jobs.recipes import parse_overrides

    write_store(simulation(flow, parse_overrides(overrides or [])), store, stop, overwrite, as_json)


@app.command()
def info(store: StorePath, as_json: Json = False) -> None:
    """Describe a store."""
    _show(summary(Store(store)), as_json)


@app.command()
def verify(store: StorePath, as_json: Json = False) -> None:
    """Check every shard against its checksum."""
    from datastore.format.verify import faults

    opened = Store(store)
    found = [{"shard": str(fault.file), "problem": fault.problem} for fault in faults(opened, launch.threads())]
    shards = sum(array.shards for array in opened.arrays.values())
    emit(
        {"store": str(store), "shards": shards, "faults": found},
        as_json,
        table(found) if found else f"All {shards} shards are intact.",
    )
    if found:
        raise Failure(
            f"{len(found)} of {shards} shards are bad. Run the command that made the store again to repair them."
        )


@app.command()
def split(
    store: StorePath,
    fractions: Annotated[str | None, Option(help="By time, as train,val,test, such as 0.8,0.1,0.1.")] = None,
    val: Annotated[list[str] | None, Option(help="Hold out trajectories, such as re=12675,21600.")] = None,
    test: Annotated[list[str] | None, Option(help="Hold out trajectories, such as aoa=15 or index=1.")] = None,
    file: Annotated[Path | None, Option(help="FlowRefiner's split file.")] = None,
    as_json: Json = False,
) -> None:
    """Set the splits, and with them the training statistics. Nothing is converted again."""
    from datastore.format import splits

    opened = Store(store)
    if [bool(fractions), bool(val or test), bool(file)].count(True) != 1:
        raise InputError("give one of --fractions, --val and --test, or --file")
    if fractions:
        opened.set_splits(
            splits.by_time(opened.trajectories, splits.parse_fractions(fractions)), f"by time, {fractions}"
        )
    elif file:
        if (time := opened.per_frame("time")) is None:
            raise InputError(f"{store} holds {opened.kind}, which have no times for FlowRefiner's split file to name")
        opened.set_splits(splits.from_flowrefiner(file, time, opened.trajectories), f"FlowRefiner's file {file.name}")
    else:
        origin = f"by trajectory; val: {' '.join(val or ['none'])}; test: {' '.join(test or ['none'])}"
        opened.set_splits(splits.by_parameter(opened.attrs["trajectories"], val or [], test or []), origin)
    emit({key: summary(opened).get(key) for key in ("store", "splits", "split_origin", "mean", "std")}, as_json)


@app.command()
def export(
    store: StorePath,
    folder: Annotated[Path, Argument(metavar="DIR")],
    layout: Annotated[Literal["fit", "tgv"] | None, Option(help="u_5.020.npy, or img_u_dns0.npy.")] = None,
    as_json: Json = False,
) -> None:
    """Write cubes back as FlowRefiner's .npy files."""
    from datastore.export import export

    emit({"folder": str(folder), "files": export(Store(store), folder, layout)}, as_json)


@app.command()
def plot(
    store: StorePath,
    out: Annotated[Path | None, Option(help="A .png, .svg or .pdf. [default: the store's name, here]")] = None,
    frame: Annotated[int | None, Option(min=0, help="[default: the middle one]")] = None,
    as_json: Json = False,
) -> None:
    """Draw slices and spectra, an image grid or a scatter, as fits the store."""
    from datastore.plot import draw

    out = out or Path(store.resolve().stem + ".png")
    if out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--out {out}: name a .png, .svg or .pdf file")
    draw(Store(store), frame).savefig(out, dpi=110)
    emit({"plot": str(out)}, as_json, str(out))


@app.command()
def fetch(
    name: Literal["cifar10", "datasaurus", "fid"],
    folder: Annotated[Path, Argument(metavar="DEST")],
    mirror: Annotated[str | None, Option(help="A URL under which your site keeps the same files.")] = None,
    as_json: Json = False,
) -> None:
    """Download public files into a folder."""
    from datastore.convert.fetch import REMOTES, fetch

    files = fetch(REMOTES[name], folder, mirror)
    notes = [f"{r.name} has no published checksum; its SHA-256 is shown." for r in REMOTES[name] if not r.checksum]
    emit({"files": files, "notes": notes}, as_json, "\n".join(f"{digest}  {path}" for path, digest in files.items()))
