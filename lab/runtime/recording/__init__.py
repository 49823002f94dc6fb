"""Taking down the commands and host phases of the lab's own runs."""
