"""Runs a function written for one example over a whole batch, as one fused kernel."""

from gaussjax._fusion.ir.branches import if_shared, in_any_example, is_being_compiled, rarely
from gaussjax._fusion.ir.gram_schmidt import gram_schmidt
from gaussjax._fusion.primitive import fuse

__all__ = ["fuse", "gram_schmidt", "if_shared", "in_any_example", "is_being_compiled", "rarely"]
