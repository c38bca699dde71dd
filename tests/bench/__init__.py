"""Benchmarks: `make bench`, or `make bench ARGS="name ..."`. Both forms of a comparison use the command's allocator."""

from hpc.engine import allocator

allocator.tune()
