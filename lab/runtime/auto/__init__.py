"""policy="auto": `costs` models a job, `sizing` cuts its chunks, `tuner` picks its devices."""
