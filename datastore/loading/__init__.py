"""From a store to training: the cache, windows and torch datasets."""
