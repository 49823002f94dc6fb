"""policy="auto": `costs` models a job, `sizing` and `allotment` cut it, `tuner` chooses."""
