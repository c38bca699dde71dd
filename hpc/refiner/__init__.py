"""The refiner: FlowRefiner (Dai et al., arXiv 2604.17149), a forecaster of 3D turbulence, and its extensions."""

from hpc.engine.method import Method
from hpc.refiner.config import Config

METHOD = Method(
    "refiner",
    Config,
    {
        "model": "hpc.refiner.model:Refiner",
        "task": "hpc.refiner.task:RefinerTask",
        "evaluation": "hpc.refiner.evaluation:Rollouts",
        "figures": "hpc.refiner.figures:figures",
        "forecast": "hpc.refiner.forecast:Forecast",
        "importer": "hpc.refiner.importer:read",
    },
)
