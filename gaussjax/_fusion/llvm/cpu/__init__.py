"""The `tiled` back end: native code that XLA calls, and runs on its own threads."""
