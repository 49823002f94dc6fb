"""From the user's OpenCL C to a built program, and what can be known of it on the way."""
