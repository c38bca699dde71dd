"""Benchmarks: `make bench`, or `make bench ARGS="name ..."`. Nothing here is a test."""
