"""lab.tune: finding, checking and timing the variants of a program's kernels."""
