"""Runs a function written for one example over a whole batch, as one fused kernel."""

from gaussjax._fusion.primitive import fuse
from gaussjax._fusion.rarely import rarely

__all__ = ["fuse", "rarely"]
