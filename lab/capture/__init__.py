"""Recording the OpenCL commands of a program that the lab does not run itself."""
