"""Runs a function written for one example over a whole batch, as one fused kernel."""

from gaussjax._fusion.ir.branches import if_shared, in_any_example, is_being_compiled, rarely
from gaussjax._fusion.primitive import fuse

__all__ = ["fuse", "if_shared", "in_any_example", "is_being_compiled", "rarely"]
