"""lab.verify: `oracle` says what is right, and `trial` and `sequences` compare runs with it."""
