"""A forecast as the origin of a store."""

import itertools
from collections.abc import Callable
from typing import Any

from datastore import Store
from datastore.convert.computed import Computed
from hpc.inference.trained import Trained


def forecast_origin(trained: Trained, store: Store, start: int | None, steps: int, load: Callable[[], Any]) -> Computed:
    """`steps` frames from frame `start` of a store, for `datastore.convert.writer`. `load` gives the model."""
    forecast = trained.method.forecast(trained.recipe, store, start, steps)
    layout = forecast.layout()
    layout.parameters |= trained.provenance() | {"from": str(store.path.resolve())}
    layout.notes += trained.store_notes(store)
    source = store.identity().model_copy(update={"splits": ""})  # a forecast is the same however its source is split
    return Computed(
        "the forecast",
        layout,
        lambda: itertools.islice(forecast.frames(load()), layout.frames),
        inputs=[store.path, trained.file],
        upstream=source.digest(),
        constants=forecast.constants(),
    )
