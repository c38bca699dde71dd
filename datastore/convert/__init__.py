"""From sources to a store: one reader per format, selection, and the parallel writer."""
