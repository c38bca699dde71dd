"""Files in, arrays out: sharded Zarr stores of flow fields, images and point sets."""

from datastore.common.errors import InputError
from datastore.format.store import Store

open = Store

__all__ = ["InputError", "Store", "open"]
