"""Layers that carry a state from token to token: short convolutions, and linear recurrences."""
