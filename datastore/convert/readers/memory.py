"""An xarray.Dataset or an array in memory as the origin of a conversion."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from datastore.common.atomic_io import value_digest
from datastore.common.errors import InputError
from datastore.convert.readers import arrays, containers, dimensions, naming
from datastore.convert.readers.variable import Container, Variable, plain
from datastore.convert.selection import Options, Selection

_NAME = "memory"


def _container(data: Any) -> Container:
    if hasattr(data, "dims"):
        dataset = data if hasattr(data, "data_vars") else data.to_dataset(name=data.name or naming.UNNAMED)
        found = containers.from_xarray(dataset, Path(_NAME), "xarray")
        for variable in found.variables.values():
            if variable.dtype.kind == "f":  # NaN is xarray's mark for a missing value
                variable.attrs.setdefault("_FillValue", np.nan)
        return found
    attrs = {}
    if np.ma.isMaskedArray(data):
        data, attrs = np.ma.filled(data.astype(np.float32), np.nan), {"_FillValue": np.nan}
    values = np.asarray(data.detach().cpu().float() if hasattr(data, "detach") else data)
    variable = Variable(Path(_NAME), naming.UNNAMED, values.shape, values.dtype, values, attrs=attrs)
    return Container(Path(_NAME), "array", {variable.name: variable.checked()})


class Memory:
    """An xarray Dataset or DataArray, a NumPy array or a torch tensor. A lazy dataset is read a piece at a time."""

    def __init__(self, data: Any, options: Options) -> None:
        self.names, self.options = [_NAME], options
        self._container = _container(data)
        opened_from = getattr(data, "encoding", {}).get("source")
        self.inputs = [Path(opened_from)] if isinstance(opened_from, str) else []

    @cached_property
    def _digest(self) -> str:
        digest = xxhash.xxh3_128(repr({key: plain(value) for key, value in self._container.attrs.items()}).encode())
        for variable in self._container.variables.values():
            digest.update(repr((variable.name, variable.shape, variable.dims, variable.dtype, variable.unit)).encode())
            for piece in variable.pieces(tuple(slice(0, n, 1) for n in variable.shape)):
                values = variable.read(piece)
                digest.update(values.tobytes() if variable.numeric else repr(values.tolist()).encode())
        return digest.hexdigest()

    def fingerprint(self) -> str:
        """Changes with any value, name or option."""
        return value_digest([self._digest, self.options.identity()])

    def open(self, scratch: Path) -> Selection:
        if not dimensions.candidates(self._container):
            raise InputError("no data: a field needs an array of numbers with two axes or more")
        try:
            return Selection(arrays.from_containers([self._container], self.options), self.options)
        except dimensions.AxesUnknown as error:
            raise InputError(f'{error}. Name them with dims, as in dims="t,x,y,z,c".') from None
