"""The commands. Nothing in the compiler imports them."""
