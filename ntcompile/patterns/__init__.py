"""Every spelling of an idea becomes one op. These modules know FX, and no kernels."""
