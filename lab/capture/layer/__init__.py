"""An OpenCL layer in C, which records any executable, and the code that builds it and reads it."""
