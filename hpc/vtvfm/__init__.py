"""VTV-FM (Jiang et al., NeurIPS 2026): second-order flow matching. † marks this project's own reading or choice."""

from hpc.engine.method import Method
from hpc.vtvfm.config import Config

METHOD = Method(
    "vtvfm",
    Config,
    {
        "model": "hpc.vtvfm.model:Generator",
        "task": "hpc.vtvfm.task:GeneratorTask",
        "evaluation": "hpc.vtvfm.evaluation:choose",
        "figures": "hpc.vtvfm.figures:figures",
        "sampling": "hpc.vtvfm.drawing:Drawer",
        "picture": "hpc.vtvfm.figures:save_picture",
    },
)
