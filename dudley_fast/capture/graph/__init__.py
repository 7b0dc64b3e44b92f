"""The one rewriter, for graphs that Dynamo captures and for those that are written directly."""

from .chains import Chain
from .program import Program

__all__ = ["Chain", "Program"]
