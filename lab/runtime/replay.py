"""Running a job again by making the same calls again.

Scheduling takes longer than a small job does, and 2% of a large one that flushes the caches. Once
`auto` has settled on one chunk on one device, nothing is left to decide, so the calls of that run
serve for the next.
"""

from time import perf_counter

from lab.records.plan import Plan
from lab.records.trace import Chunk
from lab.runtime.pipeline import Pipeline
from lab.runtime.recorder import Log, Recorder


class Replay:
    def __init__(self, plan: Plan, pipeline: Pipeline, model: Recorder) -> None:
        self.plan, self._pipeline = plan, pipeline
        self._chunk = Chunk(*model.chunks[0][:4])
        self._too_long = 1.5 * (perf_counter() - model.origin) + 1e-3
        self._calls = pipeline.calls
        self._description = model.title, model.devices, model.notes, model.routes

    @classmethod
    def of(cls, plan: Plan, pipeline: Pipeline, model: Recorder) -> "Replay | None":
        """None unless the run consisted of driver calls alone."""
        is_watched = plan.timeout or plan.on_kernel or plan.on_read or plan.drive != "threads"
        copies_on_host = any(
            held.buffer.is_proxied or held.copy.route == "staged" for held in pipeline.arrays
        )
        return None if is_watched or copies_on_host else cls(plan, pipeline, model)

    def run(self, recorder: Recorder) -> bool:
        """False if it took so much longer than its model that the job should be planned anew."""
        recorder.title, recorder.devices, recorder.notes, recorder.routes = self._description
        pipeline = self._pipeline
        log = Log(recorder, pipeline.index, 0)
        recorder.prepared = perf_counter()
        try:
            for call in self._calls:
                event = log.enqueue(call)
            event.wait()
        except BaseException:
            pipeline.worker.kernels.finish()  # or it might yet write to the user's arrays
            raise
        pipeline.pace.reset()
        recorder.chunks.append(pipeline.pace.measure(self._chunk, log.settle()))
        return perf_counter() - recorder.origin < self._too_long
