"""Plain numpy memory: its elements, its ranges of bytes, and what overlaps."""
