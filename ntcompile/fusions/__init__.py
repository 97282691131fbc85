"""Neighbouring ops become a larger op. These modules know FX, and no kernels."""
