"""The back ends behind one small interface, and the choice between them."""

from .choice import backend_for, backend_name, forced_name, use_backend
from .interface import Backend

__all__ = ["Backend", "backend_for", "backend_name", "forced_name", "use_backend"]
