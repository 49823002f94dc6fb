"""Where an array's data is current, and copying it between the host and a device."""
