"""`benchmark`: a user's own model, eager against accelerated, on their own hardware."""

from .comparison import Benchmark, Cost, benchmark

__all__ = ["Benchmark", "Cost", "benchmark"]
