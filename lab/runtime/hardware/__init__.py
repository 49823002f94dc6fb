"""The machine's devices: finding them, choosing them, and their drivers' oddities."""
