"""Running jobs on devices. The only part of the lab that imports pyopencl."""
