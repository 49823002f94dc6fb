"""A whole run: `execute` passes it to `split`, `joblist` or `chain`."""
