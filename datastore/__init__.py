"""Files in, arrays out: sharded Zarr stores of flow fields, images and point sets."""

from datastore.errors import InputError
from datastore.store import Store

open = Store

__all__ = ["InputError", "Store", "open"]
