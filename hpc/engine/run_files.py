"""Which files of a run folder are Eddyline's, and their removal. Whatever else a user keeps there stays."""

from pathlib import Path

from omegaconf import OmegaConf

from datastore import InputError
from datastore.common import atomic_io, ownership
from hpc.engine.run import Run, RunRecord

_IN_A_CHECKPOINT = ownership.matching(r"manifest\.json", r"(model|ema|optimizer)\.safetensors")
_EVALUATION = r"\w+-step\d+[\w=.-]*-[0-9a-f]{8}"
#: A first start may write these before it has written its run.json.
_CACHED = r"cache/[0-9a-f]{16}/\d+\.npy"
_PRODUCTS = ownership.matching(
    r"(weights|ema)\.safetensors",
    r"trace-rank-\d+\.json",
    _CACHED,
    r"previews/step-\d+\.png",
    r"tensorboard/events\.out\.tfevents\.[^/]+",
    rf"evaluations/(details/)?{_EVALUATION}\.json",
    rf"evaluations/{_EVALUATION}\.parts/[\w-]+\.json",
)


def check_usable(run: Run) -> None:
    """Refuses a folder that is neither a run nor empty."""
    if run.record_file.exists():
        run.record  # noqa: B018 (reading it proves the folder ours)
    elif run.path.exists() and (
        not run.path.is_dir() or ownership.foreign_files(run.path, ownership.matching(_CACHED))
    ):
        raise InputError(f"{run.path} exists and is not a run. Choose a new --out.")


def _checkpoint_folders(run: Run) -> list[Path]:
    """Oldest first, so that a removal which is cut short leaves the newest to resume from."""
    damaged = [path for path in run.checkpoints.glob("damaged-*") if _is_wholly_ours(path)]
    return [*damaged, *map(run.checkpoint, reversed(run.steps()))]


def _is_wholly_ours(checkpoint: Path) -> bool:
    is_folder = checkpoint.is_dir() and not checkpoint.is_symlink()
    return is_folder and not ownership.foreign_files(checkpoint, _IN_A_CHECKPOINT)


def remove_checkpoint(folder: Path) -> None:
    """Deletes a checkpoint at one stroke, unless someone has put a file of their own in it."""
    if _is_wholly_ours(folder):
        atomic_io.remove(folder.rename(atomic_io.scratch_beside(folder)))


def check_discardable(run: Run) -> None:
    """Refuses to start a run afresh where a checkpoint could not be removed."""
    for folder in _checkpoint_folders(run):
        if not _is_wholly_ours(folder):
            raise InputError(
                f"{folder} holds files that Eddyline did not write. Move them away, or choose a new --out."
            )


def discard(run: Run) -> None:
    """Deletes the weights, checkpoints, evaluations and pictures of a run. The caller holds its lock."""
    ownership.remove_file(run.path / "report.html")
    ownership.remove_ours(run.path, _PRODUCTS)
    for folder in _checkpoint_folders(run):
        remove_checkpoint(folder)


def remove_scratch(run: Run) -> None:
    """Clears what a killed attempt left half written; but not in evaluations/, where others may be at work."""
    atomic_io.remove_partial(run.checkpoints)
    for path in run.path.iterdir():
        if atomic_io.is_scratch(path.name):
            atomic_io.remove(path)


def write_record(run: Run, record: RunRecord) -> bool:
    """Writes run.json, and its recipe as config.yaml. Returns False if that was edited by hand, and so is kept."""
    earlier = Run(run.path)
    ours = [_as_yaml(record), _as_yaml(earlier.record)] if earlier.exists() else []
    edited = run.config.exists() and run.config.read_bytes() not in ours
    atomic_io.write_json(run.record_file, record.model_dump(mode="json"))
    if not edited:
        atomic_io.write_text(run.config, _as_yaml(record).decode())
    return not edited


def _as_yaml(record: RunRecord) -> bytes:
    return OmegaConf.to_yaml(dict(record.recipe)).encode()
