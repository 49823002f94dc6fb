"""Making variants of a kernel by editing its text."""
