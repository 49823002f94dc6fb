"""Where an array's data is current, and moving what is missing."""
