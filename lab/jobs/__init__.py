"""What the user describes: jobs, chains and lists."""
