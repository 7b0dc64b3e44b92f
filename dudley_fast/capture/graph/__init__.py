"""Rewrites the graphs that Dynamo captures."""

from .program import Program

__all__ = ["Program"]
