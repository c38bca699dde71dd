"""What all forecasters of 2D and 3D fields share, whatever their network.

`config` is the recipe, `model` the forecaster and `task` its training. At a run's first start `fitting` measures what
the data shows, and `fitted` is the record of that. `evaluation`, `scores` and `figures` judge the result.
"""
