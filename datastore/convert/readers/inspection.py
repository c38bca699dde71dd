"""`data inspect`: what a source holds, and the command that would convert it."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from datastore.common.errors import InputError
from datastore.convert.readers import arrays, containers, dimensions, naming, survey
from datastore.convert.readers.file import File
from datastore.convert.readers.variable import Container
from datastore.convert.selection import Options, Selection

_KNOWN = (
    "What converts: HDF5, NetCDF, Zarr, .npy, .npz and .mat arrays; PIV vector text; point tables; pictures; "
    "CIFAR-10; VTV-FM's .pt snapshots; and tar archives of any of these."
)
#: Variables are listed from this many files, and at most this many of them.
_FILES_LISTED, _VARIABLES_LISTED = 50, 60


class VariableInfo(BaseModel):
    """One array of a source."""

    name: str
    shape: list[int]
    dtype: str
    #: The names of its axes, where the file has them.
    dims: list[str] | None = None
    unit: str | None = None


class Outcome(BaseModel):
    """The store that the command would write."""

    kind: str
    frames: int
    trajectories: int
    channels: list[str]
    constants: list[str]
    grid: list[int]


class Inspection(BaseModel):
    """What a source holds."""

    #: None if nothing there converts.
    format: str | None
    files: int
    variables: list[VariableInfo] = []
    outcome: Outcome | None = None
    notes: list[str] = []
    #: What still stands in the way of the command.
    problem: str | None = None
    command: str | None = None

    def text(self) -> str:
        """All of it, for a person to read."""
        parts = [f"{self.format or 'No data'}: {self.files} file(s)"]
        rows = [
            (v.name, " × ".join(map(str, v.shape)) or "scalar", v.dtype, ", ".join(v.dims or []), v.unit or "")
            for v in self.variables
        ]
        if rows:
            rows.insert(0, ("variable", "shape", "type", "dimensions", "unit"))
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            parts.append("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
        if found := self.outcome:
            grid = f" on {' × '.join(map(str, found.grid))} points" if found.grid else ""
            runs = f" in {found.trajectories} trajectories" if found.trajectories > 1 else ""
            constants = f", with the constant fields {', '.join(found.constants)}" if found.constants else ""
            parts.append(
                f"The store would hold {found.frames} frame(s) of {', '.join(found.channels)}{grid}{runs}{constants}."
            )
        parts += [
            "\n".join(self.notes),
            (self.problem and f"Still to settle: {self.problem}") or "",
            self.command or "",
        ]
        return "\n\n".join(filter(None, parts))


def _variables(found: Sequence[Container]) -> list[VariableInfo]:
    listed: dict[str, VariableInfo] = {}
    for container in found:
        for v in container.variables.values():
            name = naming.variable_name(container.path) if container.bare else v.name
            dims = list(v.dims) if v.dims else None
            listed.setdefault(
                name, VariableInfo(name=name, shape=list(v.shape), dtype=v.dtype.name, dims=dims, unit=v.unit)
            )
    return list(listed.values())[:_VARIABLES_LISTED]


def _proposal(found: Sequence[Container], notes: list[str]) -> Options:
    """Options for arrays that do not name their axes."""
    with_fields = [container for container in found if dimensions.candidates(container)]
    largest = max(with_fields, key=lambda each: max(v.size for v in dimensions.candidates(each)))
    numbered = [container for container in with_fields if naming.has_number(container.path)]
    dims = dimensions.likely(largest, one_of_many=len(numbered) > 1)
    if "?" in dims:
        raise InputError(f"{largest.path} has more axes than n, t, z, y, x and c. Choose other variables with --var.")
    notes.append(
        f"The files do not say which axis is which, so --dims {','.join(dims)} is only a guess from the shapes. "
        "Check it, above all the order of x, y and z: n is the trajectory, t time and c the component."
    )
    return Options.parse({"dims": list(dims)}, "the proposed options")


def _outcome(selection: Selection) -> Outcome:
    layout = selection.layout
    return Outcome(
        kind=layout.kind,
        frames=layout.frames,
        trajectories=len(layout.trajectories),
        channels=layout.channels,
        constants=[channel.name for channel in layout.constants],
        grid=list(layout.space),
    )


def inspect(paths: Sequence[Path]) -> Inspection:
    """Describes the files at or under `paths`, and tries the conversion without writing anything."""
    everything = list(map(File, survey.listing(paths)))
    options = Options()
    form, files = survey.recognise(everything, options)
    if not files:
        endings = Counter(file.suffix or "without an ending" for file in everything).most_common(8)
        present = ", ".join(f"{count} {ending}" for ending, count in endings)
        return Inspection(format=None, files=len(everything), notes=[f"Files here: {present or 'none'}.", _KNOWN])
    result = Inspection(format=form.name if form else "tar archives", files=len(files))
    if form is None:
        result.notes.append("Converting unpacks them. To see what they hold, unpack one and inspect that.")
    else:
        try:
            found = arrays.describe([file.path for file in files[:_FILES_LISTED] if containers.claims(file)])
            result.variables = _variables(found)
            try:
                source = form.scan(files, options)
            except dimensions.AxesUnknown:
                options = _proposal(found, result.notes)
                source = form.scan(files, options)
            selection = Selection(source, options)
            result.format, result.outcome = selection.layout.format, _outcome(selection)
            result.notes += selection.layout.notes
        except InputError as error:
            result.problem = str(error)
    store = f"{naming.stem(paths[0].resolve())}{'-store' if paths[0].suffix == '.zarr' else ''}.zarr"
    extra = ["--dims", ",".join(options.dims)] if options.dims else []
    result.command = shlex.join(["eddyline", "data", "convert", *map(str, paths), store, *extra])
    return result
