"""One typed job per command. The command line, the Python API, pipelines and child processes all use these.

Each job is imported when it is first named, so that a light command pays only for its own.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from datastore import InputError
from datastore.common.atomic_io import read_json

if TYPE_CHECKING:
    from jobs.specs.base import Job

#: Each kind of job by the name of its command, as module:class within this package.
JOBS = {
    "train": "runs:TrainJob",
    "import": "runs:ImportJob",
    "export": "runs:ExportJob",
    "evaluate": "inference:EvaluateJob",
    "sample": "inference:SampleJob",
    "forecast": "inference:ForecastJob",
    "score": "inference:ScoreJob",
    "collect": "reports:CollectJob",
    "report": "reports:ReportJob",
    "doctor": "doctor:DoctorJob",
    "data convert": "data:ConvertJob",
    "data simulate": "data:SimulateJob",
    "data info": "data:InfoJob",
    "data verify": "data:VerifyJob",
    "data split": "data:SplitJob",
    "data export": "data:ExportStoreJob",
    "data plot": "data:PlotJob",
    "data fetch": "data:FetchJob",
}


def load_job(saved: str | os.PathLike[str] | Mapping[str, Any]) -> "Job[Any]":
    """The job in a file from `Job.save`, or in the values from `Job.saved`."""
    values = saved if isinstance(saved, Mapping) else read_json(Path(saved))
    if not isinstance(values, Mapping) or str(values.get("command")) not in JOBS:
        raise InputError(f"{saved} is not a saved job: its `command` must be one of {', '.join(JOBS)}")
    return resolve_name(f"{__name__}.{JOBS[values['command']]}").from_saved(values)
