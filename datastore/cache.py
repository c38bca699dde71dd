"""The loader under its public name."""

from datastore.loading.cache import Loader

__all__ = ["Loader"]
