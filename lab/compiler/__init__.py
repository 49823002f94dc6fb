"""Reading OpenCL C, and building it."""
