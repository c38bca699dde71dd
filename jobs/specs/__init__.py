"""One typed job per command. The command line, the Python API, pipelines and child processes all use these."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from datastore import InputError
from datastore.common.atomic_io import read_json
from jobs.specs.base import Job
from jobs.specs.data import ConvertJob, ExportStoreJob, FetchJob, InfoJob, PlotJob, SimulateJob, SplitJob, VerifyJob
from jobs.specs.doctor import DoctorJob
from jobs.specs.inference import EvaluateJob, ForecastJob, SampleJob, ScoreJob
from jobs.specs.reports import CollectJob, ReportJob
from jobs.specs.runs import ExportJob, ImportJob, TrainJob

__all__ = [
    "JOBS",
    "CollectJob",
    "ConvertJob",
    "DoctorJob",
    "EvaluateJob",
    "ExportJob",
    "ExportStoreJob",
    "FetchJob",
    "ForecastJob",
    "ImportJob",
    "InfoJob",
    "Job",
    "PlotJob",
    "ReportJob",
    "SampleJob",
    "ScoreJob",
    "SimulateJob",
    "SplitJob",
    "TrainJob",
    "VerifyJob",
    "load_job",
]

_KINDS: list[type[Job[Any]]] = [
    *(TrainJob, EvaluateJob, SampleJob, ForecastJob, ScoreJob, ImportJob, ExportJob, ReportJob, CollectJob, DoctorJob),
    *(ConvertJob, SimulateJob, InfoJob, VerifyJob, SplitJob, ExportStoreJob, PlotJob, FetchJob),
]
#: Each kind of job, by the name of its command.
JOBS = {kind.command: kind for kind in _KINDS}


def load_job(saved: str | os.PathLike[str] | Mapping[str, Any]) -> Job[Any]:
    """The job in a file from `Job.save`, or in the values from `Job.saved`."""
    values = saved if isinstance(saved, Mapping) else read_json(Path(saved))
    if not isinstance(values, Mapping) or str(values.get("command")) not in JOBS:
        raise InputError(f"{saved} is not a saved job: its `command` must be one of {', '.join(JOBS)}")
    return JOBS[values["command"]].from_saved(values)
