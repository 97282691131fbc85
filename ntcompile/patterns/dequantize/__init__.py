"""Weights that the graph computes from codes of 4 or 8 bits."""
