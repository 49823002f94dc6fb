"""What the user describes: jobs, chains and their arguments, checked against the kernel."""
