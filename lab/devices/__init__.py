"""The machine's devices: discovery, queues, threads, profiling events and driver quirks."""
