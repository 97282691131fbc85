"""Check every causal LM family in the installed transformers, at a tiny size."""

from ntcompile.tools.survey.run import survey

__all__ = ["survey"]
