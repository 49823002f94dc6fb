"""What is kept for each device while the process lives: queues, programs, pins and threads."""
