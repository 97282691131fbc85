"""Compare eager, Inductor and ntops on checked outputs. `ntcompile bench` and benchmarks/ use it."""
