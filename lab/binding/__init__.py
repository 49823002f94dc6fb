"""A job held against its kernel: its arguments, its work-groups, and what it touches."""
