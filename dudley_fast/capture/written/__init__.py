"""Known layers in a row are written straight into a graph, which costs no capture."""

from .stretches import run_in_stretches, run_without_capture, written_chain

__all__ = ["run_in_stretches", "run_without_capture", "written_chain"]
