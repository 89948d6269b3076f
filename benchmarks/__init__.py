"""Timings of gaussjax beside its peers; run `python -m benchmarks`."""
