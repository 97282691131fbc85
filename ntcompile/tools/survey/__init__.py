"""Check every model family in the installed transformers, at a tiny size."""
