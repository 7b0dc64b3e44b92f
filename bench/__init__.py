"""Benchmarks, and the report for a GPU machine. docs/benchmarks.md describes both."""
