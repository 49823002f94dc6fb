"""What the user asks to run, checked and made ready for a set of workers."""
