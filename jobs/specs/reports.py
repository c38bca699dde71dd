"""The jobs that gather results into tables and pages."""

from contextlib import chdir
from pathlib import Path

from pydantic import Field

from hpc.engine.stop import Stop
from jobs import output
from jobs.cluster.folder import JobFolder
from jobs.cluster.plan import Task
from jobs.report import summary, tables
from jobs.specs.base import Job, Place, Result


def _merge_parts(folder: JobFolder, task: Task, path: Path) -> None:
    from jobs.specs.inference import EvaluateJob

    if task.job:  # the parts that an earlier release left cannot be merged by this one
        with chdir(folder.plan.cwd):
            EvaluateJob.from_saved(task.job).merge(path)


class Collected(Result, summary.Summary):
    """One table of many evaluations, and the files that hold it. It has `.rows` and `.to_pandas()`."""

    files: list[Path]

    def text(self) -> str:
        lines = [f"MISSING {output.printable(entry.task)}: {output.printable(entry.why)}" for entry in self.missing]
        return "\n".join([output.table(tables.readable(self)), *lines])

    def failure(self) -> str | None:
        if self.complete:
            return None
        return f"the table is partial: {len(self.missing)} task(s) are missing. `eddyline retry` queues failed ones."


class CollectJob(Job[Collected]):
    """Gathers the evaluations of a job folder, a run or a folder of runs into summary.csv, .json and .html there."""

    command, positional = "collect", ("folder",)

    folder: Place

    def inputs(self) -> list[Path]:
        return [self.folder]

    def _work(self, stop: Stop) -> Collected:
        found = summary.gather(self.folder, _merge_parts)
        files = tables.write(found, self.folder)
        moved = [
            f"summary{file.suffix} is not as Eddyline left it, so it is kept. The table is in {file}."
            for file in files
            if file.stem != "summary"
        ]
        return Collected(**dict(found) | {"files": files, "notes": found.notes + moved})


class Reported(Result):
    """The page's file."""

    report: Path

    def text(self) -> str:
        return str(self.report)


class ReportJob(Job[Reported]):
    """Writes one self-contained HTML page about runs or job folders: by default report.html in the first."""

    command, positional = "report", ("folders",)

    folders: list[Place] = Field(min_length=1)
    out: Place | None = None

    def inputs(self) -> list[Path]:
        return self.folders

    def outputs(self) -> list[Path]:
        return [self.out] if self.out else []

    def _work(self, stop: Stop) -> Reported:
        from jobs.report.page import write_report

        return Reported(report=write_report(self.folders, self.out, _merge_parts).resolve())
