"""Trying devices and kernels outside any run."""
