"""Eddyline's public API. docs/python.md describes it. Importing it imports no torch and changes nothing."""

from pkgutil import resolve_name as _resolve_name
from typing import TYPE_CHECKING as _TYPE_CHECKING

from datastore import InputError, Store, open
from datastore.common.errors import Failure, Stopped
from datastore.common.settings import Settings
from hpc import load
from hpc.engine.config import Recipe
from hpc.engine.evaluator import Evaluator, Row
from hpc.engine.metadata import DataDescription
from hpc.engine.method import Method
from jobs.api import Submission, convert, evaluate, submit, train
from jobs.specs import load_job
from jobs.specs.base import Job
from jobs.specs.data import ConvertJob, ExportStoreJob, FetchJob, InfoJob, PlotJob, SimulateJob, SplitJob, VerifyJob
from jobs.specs.doctor import DoctorJob
from jobs.specs.inference import EvaluateJob, ForecastJob, SampleJob, ScoreJob
from jobs.specs.reports import CollectJob, ReportJob
from jobs.specs.runs import ExportJob, ImportJob, TrainJob

if _TYPE_CHECKING:
    from datastore.loading.windows import WindowDataset
    from hpc.engine.model import Model
    from hpc.engine.task import Batch, FirstStart, Task

#: These import torch, so each is imported when it is first used.
_LAZY = {
    "WindowDataset": "datastore.loading.windows",
    "Model": "hpc.engine.model",
    "Task": "hpc.engine.task",
    "Batch": "hpc.engine.task",
    "FirstStart": "hpc.engine.task",
}

__all__ = [
    "Batch",
    "CollectJob",
    "ConvertJob",
    "DataDescription",
    "DoctorJob",
    "EvaluateJob",
    "Evaluator",
    "ExportJob",
    "ExportStoreJob",
    "Failure",
    "FetchJob",
    "FirstStart",
    "ForecastJob",
    "ImportJob",
    "InfoJob",
    "InputError",
    "Job",
    "Method",
    "Model",
    "PlotJob",
    "Recipe",
    "ReportJob",
    "Row",
    "SampleJob",
    "ScoreJob",
    "Settings",
    "SimulateJob",
    "SplitJob",
    "Stopped",
    "Store",
    "Submission",
    "Task",
    "TrainJob",
    "VerifyJob",
    "WindowDataset",
    "convert",
    "evaluate",
    "load",
    "load_job",
    "open",
    "submit",
    "train",
]


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'eddyline' has no attribute {name!r}")
    return _resolve_name(f"{_LAZY[name]}:{name}")


def __dir__() -> list[str]:
    return __all__
