"""Formulas as programs: tracing them, differentiating them, and what their steps mean."""
