"""policy="auto": a `tuner` cuts a job, a `balancer` cuts a chain, and both choose their devices."""
