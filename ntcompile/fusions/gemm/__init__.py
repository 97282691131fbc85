"""Matmuls of few rows, and the neighbours that they take in."""
