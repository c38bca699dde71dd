"""What `train` reports. This module imports no torch."""

from pydantic import Field

from datastore.format.metadata import Record


class TrainingSummary(Record):
    """A run's size and plan, and once it has trained, its result."""

    run: str
    steps: int
    parameters: int
    precision: str
    device: str
    #: The step that this start went on from; None for a first start.
    resumes_from: int | None
    #: The fields of `hpc.engine.batching.BatchPlan`. Memory is in bytes, for one rank.
    batch: int
    ranks: int
    accumulation: int
    micro_batch: int
    recompute: str
    memory: float
    budget: float
    #: A dry run has the notes that would be logged, and none of the rest.
    notes: list[str] = Field(default=[])
    seconds: float | None = None
    best_step: int | None = None
    weights: str | None = None
