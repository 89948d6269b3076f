"""Runs a function written for one example over a whole batch, as one fused kernel."""

from gaussjax._fusion.branches import if_shared, rarely
from gaussjax._fusion.primitive import fuse

__all__ = ["fuse", "if_shared", "rarely"]
