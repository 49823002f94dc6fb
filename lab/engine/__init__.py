"""Split execution: tasks are cut into chunks, lowered to commands, and run by one executor."""
