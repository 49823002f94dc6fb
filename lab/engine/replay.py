"""Running a job again by making the same calls again.

Scheduling takes longer than a small job does, and 2% of a 20 ms one that flushes the caches. Once
`auto` has settled on one device nothing is left to decide, so the calls of a run serve for the
next. They are all enqueued at once, which is why only a short run is replayed.
"""

from time import perf_counter

from lab.devices.recorder import Log, Recorder
from lab.engine.auto.costs import LONGEST_SECONDS
from lab.engine.pipeline import Pipeline
from lab.engine.stopping import wind_down
from lab.records.plan import Plan


class Replay:
    def __init__(self, plan: Plan, pipeline: Pipeline, model: Recorder) -> None:
        self.plan, self._pipeline = plan, pipeline
        self._calls = sorted((pipeline.calls or {}).items())
        self._too_long = 1.5 * (perf_counter() - model.origin) + 1e-3
        self._description = model.title, model.devices, model.notes, model.routes

    @staticmethod
    def could_follow(plan: Plan, pipeline: Pipeline) -> bool:
        """Whether a run would consist of driver calls alone."""
        is_watched = plan.timeout or plan.on_kernel or plan.on_read or plan.drive != "threads"
        return not (is_watched or plan.depth or pipeline.most_items) and not any(
            held.store.is_proxied or held.copy.route == "staged" for held in pipeline.arrays
        )

    @classmethod
    def of(cls, plan: Plan, pipeline: Pipeline, model: Recorder) -> "Replay | None":
        is_short = perf_counter() - model.origin < 1.5 * LONGEST_SECONDS
        is_whole = pipeline.calls and (len(pipeline.calls) == 1 or not pipeline.blocks_midway)
        return cls(plan, pipeline, model) if is_short and is_whole else None

    def run(self, recorder: Recorder) -> bool:
        """False if it took so much longer than its model that the job should be planned anew."""
        recorder.title, recorder.devices, recorder.notes, recorder.routes = self._description
        pipeline, worker = self._pipeline, self._pipeline.worker
        logs = []
        recorder.prepared = perf_counter()
        try:
            for chunk, calls in self._calls:
                logs.append(log := Log(recorder, pipeline.index, chunk.number))
                for call in calls:
                    log.enqueue(call)
                if len(self._calls) > 1:  # an only chunk has one queue, which the wait flushes
                    worker.flush()
            pipeline.pace.reset()
            for (chunk, _), log in zip(self._calls, logs, strict=True):
                log.pending[-1][0].wait()
                recorder.chunks.append(pipeline.pace.measure(chunk, log.settle()))
        except BaseException as error:
            begun = self._calls[len(recorder.chunks) : len(logs)]
            recorder.unfinished = [chunk for chunk, _ in begun]
            wind_down(error, self, [worker], logs)
            raise
        return perf_counter() - recorder.origin < self._too_long
