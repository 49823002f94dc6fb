"""How work is cut and shared out. No driver is called here, so a simulation runs the same code."""
