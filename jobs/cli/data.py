"""eddyline data ..."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from jobs.cli.calls import Call
from jobs.cli.options import Json, Overrides, Overwrite, StorePath, settings
from jobs.output import emit

app = Typer(help="Make, check and look at stores.", no_args_is_help=True, rich_markup_mode=None)

Sources = Annotated[list[Path], Argument(metavar="SOURCE...", help="Files, folders or .tar.gz archives.")]


@app.command()
def inspect(sources: Sources, as_json: Json = False) -> None:
    """List what a source holds, and print the command that would convert it."""
    from datastore.convert.readers import inspection

    found = inspection.inspect(sources)
    emit(found.model_dump(mode="json", exclude=set() if as_json else {"notes"}), as_json, found.text())


@app.command()
def convert(
    sources: Sources,
    store: StorePath,
    var: Annotated[
        list[str] | None,
        Option(metavar="NAME[=a,b,c]", help="A variable to take, with names for its components; may be repeated."),
    ] = None,
    dims: Annotated[
        str | None, Option(metavar="t,x,y,z,c", help="The source's axes: n trajectory, t time, z y x, c component.")
    ] = None,
    names: Annotated[str | None, Option(metavar="u,v,w,p", help="Names for the channels of a bare array.")] = None,
    missing: Annotated[
        Literal["mask", "refuse"] | None,
        Option(help="What becomes of missing values. [default: mask those that the source marks, refuse other NaN]"),
    ] = None,
    channels: Annotated[str | None, Option(help="Channels or columns to keep, such as u,v,w.")] = None,
    frames: Annotated[str | None, Option(help="START:STOP[:STEP] of the frames; of each, if there are runs.")] = None,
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
    shard_mb: Annotated[float | None, Option(min=0.001, max=4096, help="A shard's size in MiB. [default: 16]")] = None,
    compress: Annotated[bool, Option("--compress", help="Compress the shards, losslessly.")] = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> Call:
    """Convert files into a store. Run it again to continue or repair one. Also runs under mpiexec or srun."""
    from datastore.convert.selection import Options
    from jobs.specs.data import ConvertJob

    given = {
        "var": var,
        "dims": dims,
        "names": names,
        "missing": missing,
        "channels": channels,
        "frames": frames,
        "crop": crop,
        "stride": stride,
        "dt": dt,
        "spacing": spacing,
        "axes": axes,
        "periodic": periodic,
        "split_gaps": split_gaps,
        "dataset": dataset,
        "decimal": decimal,
    }
    options = Options.parse({name: value for name, value in given.items() if value is not None}, "options")
    job = ConvertJob(
        sources=sources, store=store, options=options, shard_mb=shard_mb, compress=compress, overwrite=overwrite
    )
    return Call(job, as_json)


@app.command()
def simulate(
    flow: Annotated[str, Argument(metavar="fit|tgv|ns2d|ks2d|points|wake")],
    store: StorePath,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> Call:
    """Simulate a flow into a store."""
    from jobs.specs.data import SimulateJob

    return Call(SimulateJob(flow=flow, store=store, overrides=settings(overrides), overwrite=overwrite), as_json)


@app.command()
def info(store: StorePath, as_json: Json = False) -> Call:
    """Describe a store."""
    from jobs.specs.data import InfoJob

    return Call(InfoJob(store=store), as_json)


@app.command()
def verify(store: StorePath, as_json: Json = False) -> Call:
    """Check every shard against its checksum."""
    from jobs.specs.data import VerifyJob

    return Call(VerifyJob(store=store), as_json)


@app.command()
def split(
    store: StorePath,
    fractions: Annotated[
        str | None, Option(help="Train,val,test, such as 0.8,0.1,0.1: by time, or of each class of items.")
    ] = None,
    val: Annotated[list[str] | None, Option(help="Hold out trajectories, such as re=12675,21600.")] = None,
    test: Annotated[list[str] | None, Option(help="Hold out trajectories, such as aoa=15 or index=1.")] = None,
    file: Annotated[Path | None, Option(help="FlowRefiner's split file.")] = None,
    as_json: Json = False,
) -> Call:
    """Set the splits, and with them the training statistics. Nothing is converted again."""
    from jobs.specs.data import SplitJob

    return Call(SplitJob(store=store, fractions=fractions, val=val or [], test=test or [], file=file), as_json)


@app.command()
def export(
    store: StorePath,
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder, or a new file for netcdf.")],
    format_: Annotated[
        Literal["npy", "netcdf", "vtk"] | None, Option("--format", help="[default: netcdf for a .nc file, else npy]")
    ] = None,
    layout: Annotated[Literal["fit", "tgv"] | None, Option(help="For npy: u_5.020.npy, or img_u_dns0.npy.")] = None,
    as_json: Json = False,
) -> Call:
    """Write a store as FlowRefiner's .npy files, as NetCDF for xarray, or as VTK for ParaView."""
    from jobs.specs.data import ExportStoreJob

    return Call(ExportStoreJob(store=store, out=out, format=format_, layout=layout), as_json)


@app.command()
def plot(
    store: StorePath,
    out: Annotated[Path | None, Option(help="A .png, .svg or .pdf. [default: the store's name, here]")] = None,
    frame: Annotated[int | None, Option(min=0, help="[default: the middle one]")] = None,
    as_json: Json = False,
) -> Call:
    """Draw slices and spectra, an image grid or a scatter, as fits the store."""
    from jobs.specs.data import PlotJob

    return Call(PlotJob(store=store, out=out, frame=frame), as_json)


@app.command()
def fetch(
    name: Literal["cifar10", "datasaurus", "fid"],
    folder: Annotated[Path, Argument(metavar="DEST")],
    mirror: Annotated[str | None, Option(help="A URL under which your site keeps the same files.")] = None,
    as_json: Json = False,
) -> Call:
    """Download public files into a folder."""
    from jobs.specs.data import FetchJob

    return Call(FetchJob(name=name, folder=folder, mirror=mirror), as_json)
