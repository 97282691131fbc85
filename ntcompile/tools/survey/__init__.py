"""Check every causal LM family in the installed transformers, at a tiny size."""
