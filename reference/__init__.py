"""Unoptimized implementations of docs/method.md, for tests and benchmarks. The package never imports them."""
