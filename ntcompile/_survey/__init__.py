"""Check every causal LM family in the installed transformers, at a tiny size."""

from .run import survey

__all__ = ["survey"]
