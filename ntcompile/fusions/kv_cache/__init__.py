"""An attention takes in the work on its new tokens: norms, RoPE and the writes to its cache."""
