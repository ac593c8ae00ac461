"""Building a store from its source. `planner` creates a `Plan`, which is data, and `execute` runs it.

Only `cluster` and `worker` import Dask.
"""
