"""Find short causal convolutions, the gated delta rule and the selective scan."""
