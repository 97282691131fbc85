"""A recurrence takes in its convolution and its gated norm, and updates its states in place."""
