"""Wrong persistent rows."""

from collections.abc import Sequence

from sim.executors.input_batch import InputBatch
from sim_kernels.arrays import Floats


class RowsWithLateCounts(InputBatch):
    """With asynchronous scheduling the counts are copied back without a wait, and land after the rows have moved."""

    _in_transit: tuple[Sequence[int], Sequence[int]] = (), ()

    def record_accepted(self, rows: Sequence[int], counts: Sequence[int]) -> None:
        super().record_accepted(rows, counts)
        if self.settings.runs_ahead:
            self._in_transit = rows, counts

    def condense(self) -> list[int]:
        moved = super().condense()
        super().record_accepted(*self._in_transit)
        return moved


class RowsCutByTheStepBefore(InputBatch):
    """With asynchronous scheduling, the only count that the host has is that of the step before."""

    _count: int | None = None

    def temperatures(self, rows: Sequence[int], samples: Sequence[int]) -> Floats:
        temperatures = super().temperatures(rows, samples)
        if self.settings.runs_ahead and self._count is not None:
            temperatures[self._count :] = self.default_temperature
        self._count = len(temperatures)
        return temperatures


class RowsThatKeepTheirTail(InputBatch):
    def move_row(self, source: int, target: int) -> None:
        """It copies only as many block ids as the request has."""
        tail = self.block_table[target, self.num_blocks[source] :].copy()
        super().move_row(source, target)
        self.block_table[target, self.num_blocks[source] :] = tail


class RowsNeverCleared(InputBatch):
    def clear_row(self, row: int) -> None:
        pass
