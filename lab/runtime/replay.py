"""Running a trifling job again by making the same calls again.

Scheduling takes longer than a job of a few thousand items does. Once `auto` has settled on one
chunk on one device, nothing is left to decide, so the calls of that run serve for the next.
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
        self._calls = pipeline.calls
        self._description = model.title, model.devices, model.notes, model.routes

    @staticmethod
    def suits(plan: Plan, pipeline: Pipeline) -> bool:
        """Whether a run consists of driver calls alone."""
        is_watched = plan.timeout or plan.on_kernel or plan.on_read or plan.drive != "threads"
        return not is_watched and not any(
            held.buffer.is_proxied or held.copy.route == "staged" for held in pipeline.arrays
        )

    def run(self, recorder: Recorder) -> None:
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
