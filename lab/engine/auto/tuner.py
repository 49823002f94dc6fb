"""What policy="auto" learns of a job from one run to the next."""

from collections.abc import Collection, Mapping, Sequence

from lab.devices.discovery import Devices
from lab.engine.auto.costs import LONGEST_SECONDS, Costs, Profile
from lab.engine.auto.device_sets import (
    LEAST_SHARE,
    SAMPLES,
    DeviceSet,
    DeviceSets,
    is_streaming,
    slowdown,
)
from lab.engine.auto.partition import partition, unevenness
from lab.engine.auto.sizing import Sizing
from lab.engine.policies import Policy
from lab.memory.transfer import SMALL_BYTES
from lab.records.trace import Chunk

_SECOND_DEVICE_SECONDS = 300e-6  # what the host spends on running a second device at all
_EVEN_ENOUGH = 0.04
_SURPRISING = 0.2  # twice running, and the costs are learned anew from small chunks
_LEAST_WEIGHT = 0.3  # of the latest run, in a device's speed


class Tuner:
    """What is known of one job under one plan. `left_out` is what the kernel's history suggests."""

    def __init__(self, devices: Devices, left_out: Mapping[int, str]) -> None:
        self.sets = DeviceSets(devices, left_out)
        self.presumed = set(left_out)  # left out before this job had run
        self._costs: dict[DeviceSet, Costs] = {}
        self.data_bytes = 0  # in the job's arrays
        self.partitions = False  # the next run is shared out beforehand
        self.was_even = False  # the last run had one device, or a partition that ended evenly
        self.is_settled = False  # the last run was as good as the next will be
        self._sized = self._partitioned = self._surprises = 0  # counts of runs
        self._is_trusted = self._is_balanced = self._avoids_staging = False

    def policy(self, total: int, waves: Mapping[int, int]) -> Policy:
        costs = self._known_costs(total)
        if self.data_bytes < SMALL_BYTES:  # its copies are all latency, which pieces only repeat
            devices = {index: cost._replace(exposed=0) for index, cost in costs.devices.items()}
            costs = costs._replace(devices=devices)
        return partition(costs, self.sets.chosen) if self.partitions else Sizing(costs, waves)

    def resting(self, unsettled: Collection[int]) -> Collection[int]:
        """The devices that get no work until their arrays are pinned.

        Where memory is the limit, staging takes more from a CPU than the GPU gives back.
        """
        can_spare = len(unsettled) < len(self.sets.chosen) and not self.partitions
        return unsettled if self._avoids_staging and can_spare else ()

    def is_outdated(self, planned: float, repeated: float) -> bool:
        """Whether a run's commands took so much longer when repeated that it needs a new plan."""
        return repeated > (1.05 * planned if self.partitions else 1.5 * planned + 1e-3)

    def _known_costs(self, total: int) -> Costs:
        known = self._costs.get(self.sets.chosen) or self._costs.get(self.sets.full)
        return known or Costs(Profile.even(total), {})

    def learn(
        self, chunks: Sequence[Chunk], total: int, wall: float | None, unsettled: Collection[int]
    ) -> None:
        """Take in a run on the chosen devices, and choose those of the next.

        wall: its seconds, if it was warm.
        unsettled: devices whose transfers were slower than they will be from now on.
        """
        sets, known = self.sets, self._known_costs(total)
        used = sets.chosen
        if self.partitions:
            self._partitioned += 1
            costs = known.corrected(chunks, weight=max(1 / self._partitioned, _LEAST_WEIGHT))
            uneven = unevenness(chunks, used)
            self._surprises = self._surprises + 1 if uneven > _SURPRISING else 0
            self.was_even = uneven < _EVEN_ENOUGH
            self._is_balanced |= self.was_even or self._partitioned > SAMPLES
        else:
            costs, self._surprises, self.was_even = known.updated(chunks), 0, len(used) == 1
            self._sized += not unsettled
            self._is_trusted |= self._sized > SAMPLES or known.agrees_with(costs)
        if not unsettled:
            self._costs[used] = costs
        # A run that began with small chunks to time a device may be warm, and yet is no model.
        was_probing = any(known.underrates(chunk.device, costs) for chunk in chunks)
        is_settling = was_probing or (self._could_partition(used) and not self._is_balanced)
        if wall is not None and not is_settling:
            sets.walls[used].append(wall)
        if used == sets.full and len(used) > 1:
            self._shortlist(costs, unsettled)
        sets.choose()
        is_known = self._is_trusted and self._surprises < 2
        self.partitions = self._could_partition(sets.chosen) and is_known
        self.is_settled = not (is_settling or sets.is_trial) and sets.chosen == used

    def _could_partition(self, devices: DeviceSet) -> bool:
        costs = self._costs.get(devices)
        if len(devices) == 1 or not costs or not set(devices) <= set(costs.devices):
            return False
        return costs.together(devices) < LONGEST_SECONDS

    def _shortlist(self, costs: Costs, unsettled: Collection[int]) -> None:
        sets = self.sets
        timed = {device: costs.devices[device] for device in sets.full if device in costs.devices}
        best = min(timed, key=lambda device: timed[device].alone)
        ideal = costs.together(timed)
        is_too_small = timed[best].alone - ideal < _SECOND_DEVICE_SECONDS
        reasons = {}
        for device in set(sets.full) - {best, *unsettled}:
            cost = timed.get(device)
            share = max(ideal - cost.once, 0) * cost.speed if cost else 0.0
            if is_too_small and timed[best].alone < _SECOND_DEVICE_SECONDS / LEAST_SHARE:
                reasons[device] = "the job is too small for a second device to help"
            elif is_too_small or share < LEAST_SHARE:
                reasons[device] = f"it would do only {share:.1%} of the work"

        do_half = costs.together(timed.keys() - unsettled) <= 2 * ideal
        self._avoids_staging = do_half and is_streaming(self.data_bytes, ideal)

        walls = sets.walls[sets.full]
        to_beat = slowdown(self.data_bytes, ideal) * (min(walls) if len(walls) > 1 else ideal)
        to_beat += _SECOND_DEVICE_SECONDS
        rivals = [d for d in sets.full if d not in timed or timed[d].at_best < to_beat]
        sets.leave_out(reasons)
        if not unsettled:
            self._costs[sets.full] = costs
            sets.try_alone(rivals)
