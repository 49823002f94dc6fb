"""Taking down those of other people's pyopencl code."""
