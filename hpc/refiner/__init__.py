"""The refiner: FlowRefiner (Dai et al., arXiv 2604.17149) as an objective within `hpc.forecasting`.

With `refine.levels=0` it is that package's plain regression.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from datastore import Store
from hpc.engine.metadata import DataDescription, Json
from hpc.engine.method import Imported
from hpc.forecasting.fitted import Fitted
from hpc.forecasting.method import ForecastMethod
from hpc.refiner.config import Config

if TYPE_CHECKING:
    from hpc.refiner.model import Refiner
    from hpc.refiner.task import RefinerTask


class RefinerMethod(ForecastMethod[Config]):
    """The method's entry. Each part is imported when it is first asked for, since it needs torch."""

    recipe = Config

    def task(self, recipe: Config, store: Store) -> "RefinerTask":
        from hpc.refiner.task import RefinerTask

        return RefinerTask(recipe, store)

    def model(self, recipe: Config, data: DataDescription, fitted: Json) -> "Refiner":
        from hpc.refiner.model import Refiner

        return Refiner(recipe, data, Fitted.read(fitted, data))

    def import_checkpoint(self, checkpoint: Any, store: Store | None, stats: Path | None) -> Imported | None:
        from hpc.refiner.importer import read

        return read(checkpoint, store, stats)


METHOD = RefinerMethod()
