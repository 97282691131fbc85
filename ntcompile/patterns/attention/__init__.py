"""Every spelling of attention."""
