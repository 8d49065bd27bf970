"""The worker's persistent rows, as in vLLM's `InputBatch`. A request keeps a row from step to step."""

import heapq
from collections.abc import Sequence

import numpy as np

from sim.core.records import BlockTable
from sim.core.settings import EngineSettings
from sim_kernels.arrays import Floats, Ints

NONE = -1  # in place of a request, a block or a state slot
_FIRST_ROWS = 8


class InputBatch:
    """A new request fills the lowest hole, and the last rows then move into the holes that are left."""

    def __init__(self, settings: EngineSettings, temperature: float) -> None:
        """`temperature` is that of a row without a request."""
        self.settings = settings
        self.default_temperature = temperature
        self.row_of: dict[int, int] = {}
        self._requests: list[int] = []  # by row, up to the last that is in use
        self._holes: list[int] = []  # a heap
        self._tables: dict[int, BlockTable] = {}  # by request, as last written to its row

        self.block_table = np.full((_FIRST_ROWS, 1), NONE, np.int32)
        self.num_blocks = np.zeros(_FIRST_ROWS, np.int64)
        self.temperature = np.full(_FIRST_ROWS, temperature, np.float32)
        self.state_slot = np.full(_FIRST_ROWS, NONE)
        self.num_accepted = np.zeros(_FIRST_ROWS, np.int64)  # drafts, in its latest step

    def add(self, request: int, temperature: float, state_slot: int) -> None:
        if self._holes:
            row = heapq.heappop(self._holes)
        else:
            row = len(self._requests)
            self._requests.append(NONE)
            if row == len(self.num_blocks):
                self._double_rows()
        self._requests[row] = request
        self.row_of[request] = row
        self._tables[request] = ()
        self.block_table[row] = NONE
        self.num_blocks[row] = self.num_accepted[row] = 0
        self.temperature[row] = temperature
        self.state_slot[row] = state_slot

    def _double_rows(self) -> None:
        more = (0, len(self.num_blocks))
        self.block_table = np.pad(self.block_table, (more, (0, 0)), constant_values=NONE)
        self.num_blocks = np.pad(self.num_blocks, more)
        self.temperature = np.pad(self.temperature, more, constant_values=self.default_temperature)
        self.state_slot = np.pad(self.state_slot, more, constant_values=NONE)
        self.num_accepted = np.pad(self.num_accepted, more)

    def remove(self, request: int) -> None:
        row = self.row_of.pop(request)
        del self._tables[request]
        self._requests[row] = NONE
        heapq.heappush(self._holes, row)
        self.clear_row(row)

    def clear_row(self, row: int) -> None:
        """Dummy sequences read the rows past the last request's."""
        self.state_slot[row] = NONE

    def condense(self) -> list[int]:
        """Returns the requests that moved."""
        moved = []
        requests = self._requests
        while self._holes:
            hole = heapq.heappop(self._holes)
            while requests and requests[-1] == NONE:
                requests.pop()
            if hole < len(requests):
                requests[hole] = request = requests.pop()
                self.row_of[request] = hole
                self.move_row(len(requests), hole)
                self.clear_row(len(requests))
                moved.append(request)
        return moved

    def move_row(self, source: int, target: int) -> None:
        for array in (self.block_table, self.num_blocks, self.temperature, self.state_slot, self.num_accepted):
            array[target] = array[source]

    def set_table(self, request: int, table: BlockTable) -> None:
        if table is self._tables[request]:
            return
        self._tables[request] = table
        row = self.row_of[request]
        self._widen(len(table))
        self.block_table[row, len(table) : self.num_blocks[row]] = NONE
        self.block_table[row, : len(table)] = table
        self.num_blocks[row] = len(table)

    def _widen(self, columns: int) -> None:
        if columns > self.block_table.shape[1]:
            self.block_table = np.pad(self.block_table, ((0, 0), (0, columns)), constant_values=NONE)

    def tables(self, rows: Sequence[int], columns: int) -> Ints:
        self._widen(columns)
        return self.block_table[:, :columns].take(rows, 0)

    def columns_after(self, row: int, tokens: int) -> Ints:
        """Enough of a row's table past its own blocks for so many tokens of padding."""
        first = self.num_blocks[row]
        end = first - (-tokens // self.settings.block_size)
        self._widen(end)
        return self.block_table[row, first:end]

    def dummy_state_slots(self, count: int) -> Ints:
        return self.state_slot[len(self._requests) :][:count]

    def temperatures(self, rows: Sequence[int], samples: Sequence[int]) -> Floats:
        """One for each row of logits."""
        return self.temperature.take(rows).repeat(samples)

    def record_accepted(self, rows: Sequence[int], counts: Sequence[int]) -> None:
        self.num_accepted[list(rows)] = counts
