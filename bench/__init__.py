"""Benchmarks, experiments and the report for a GPU machine. docs/benchmarks.md has a map."""
