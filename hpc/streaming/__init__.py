"""Streaming forecasts of measured flow, after Track 2 of the NeurIPS 2026 RealPDE competition."""

from hpc.engine.method import Method
from hpc.streaming.config import Config

METHOD = Method(
    "streaming",
    Config,
    {
        "model": "hpc.streaming.model:Forecaster",
        "task": "hpc.streaming.task:StreamingTask",
        "evaluation": "hpc.streaming.replay:Replay",
        "figures": "hpc.streaming.figures:figures",
        "importer": "hpc.streaming.importer:read",
        "exporter": "hpc.streaming.exporter:export",
        "scorer": "hpc.streaming.scores:score_files",
    },
)
