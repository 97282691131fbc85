"""Compare eager, Inductor and ntops on checked outputs, for `ntcompile bench` and benchmarks/."""
