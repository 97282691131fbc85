"""Every private import and patch of torch, Triton and NineToothed, each with its reason."""
