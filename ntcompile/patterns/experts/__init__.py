"""The routed MLP of a mixture of experts, in each of its spellings."""
