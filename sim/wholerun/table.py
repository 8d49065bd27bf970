"""All that follows from an engine's passes: each request's times, and what each pass held."""

import numpy as np

from sim.core.protocols import Ints
from sim.core.records import Batch, Chunk, CohortRows, Limit, Step, StepOutput, Usage
from sim.wholerun.loop import Loop, columns

_REQUESTS_AT_A_TIME = 4096
_PASSES_AT_A_TIME = 16_384


def _before(totals: Ints, passes: Ints) -> Ints:
    """A running total before each of these passes."""
    return np.where(passes > 0, totals[passes - 1], 0)


def _running_total(values: Ints) -> Ints:
    return np.concatenate([[0], values.cumsum()])


class PassTable:
    """Requests are counted by their place among this engine's. `indexes` gives their place in the workload."""

    def __init__(self, replica: int, loop: Loop, indexes: list[int]) -> None:
        self.replica = replica
        self.loop = loop
        self.indexes = indexes
        self._column = columns(loop.passes)
        self.scheduled_ns = self._column["scheduled_ns"]
        self.end_ns = self._column["end_ns"]
        self.end_step = self._column["end_step"].copy()  # a search needs it in one piece
        self._prefilled = self._column["prefilled"].copy()
        self._queued_ns = np.array(loop.queued_ns)
        self._input_len = np.array(loop.traffic.input_len)
        self._output_len = np.array(loop.traffic.output_len)
        self._prompt_starts = _running_total(self._input_len)

        self.admitted_in = self._prefilled.searchsorted(self._prompt_starts[:-1], "right")
        self.first_token_in = self._prefilled.searchsorted(self._prompt_starts[1:])
        self.last_token_in = self.end_step.searchsorted(self.end_step[self.first_token_in] + self._output_len - 1)

        # When a step ends, an asynchronous engine has mostly scheduled the next, and given it slots and blocks.
        self._is_followed = np.append(self.scheduled_ns[1:] < self.end_ns[:-1], False)
        self._prompt_blocks = -(-self._input_len // loop.rules.block_size)
        self._prompt_block_starts = _running_total(self._prompt_blocks)
        self._ended_in = np.sort(self.last_token_in)
        self._settled_blocks = self._decode_blocks_minus_freed()

    def __len__(self) -> int:
        return len(self.end_ns)

    def _decode_blocks_minus_freed(self) -> Ints:
        """For each pass: the blocks that decoders have taken so far, minus all that earlier passes freed."""
        rules = self.loop.rules
        changes = np.zeros(len(self) + 1, np.int64)
        steps_scheduled = self.end_step + self._is_followed
        for first in range(0, len(self.indexes), _REQUESTS_AT_A_TIME):
            some = slice(first, first + _REQUESTS_AT_A_TIME)
            held = self._prompt_blocks[some]
            start = self._input_len[some]
            rounds = self._output_len[some] - 1
            at_first = np.where(rounds > 0, np.maximum(held, rules.decode_blocks(held, start)), held)
            at_last = np.where(rounds > 0, np.maximum(held, rules.decode_blocks(held, start + rounds - 1)), held)
            first_step = self.end_step[self.first_token_in[some]]
            np.add.at(changes, steps_scheduled.searchsorted(first_step, "right"), at_first - held)
            np.add.at(changes, self.last_token_in[some] + 1, -at_last)

            # From then on it moves one position a step, so it takes blocks at even intervals.
            times = (at_last - at_first) // rules.stride
            runs_short = first_step + rules.steps_until_short(at_first, start)
            nth = np.arange(times.sum()) - _running_total(times)[:-1].repeat(times)
            steps = runs_short.repeat(times) + nth * (rules.stride * rules.block_size)
            np.add.at(changes, steps_scheduled.searchsorted(steps, "right"), rules.stride)
        return changes.cumsum()

    def blocks(self, passes: Ints) -> Ints:
        """The blocks in use when each of these passes ends."""
        prefilled = self._prefilled[passes + self._is_followed[passes]]
        whole_prompts = self._prompt_starts.searchsorted(prefilled, "right") - 1
        unfinished = -(-(prefilled - self._prompt_starts[whole_prompts]) // self.loop.rules.block_size)
        blocks: Ints = self._prompt_block_starts[whole_prompts] + unfinished + self._settled_blocks[passes]
        return blocks

    def parts(self) -> list[Ints]:
        """All passes, few enough at a time to bound memory."""
        return [np.arange(at, min(at + _PASSES_AT_A_TIME, len(self))) for at in range(0, len(self), _PASSES_AT_A_TIME)]

    def pool_never_mattered(self) -> bool:
        """Whether the pool had room for the longest prompt even at its peak use."""
        rules = self.loop.rules
        peak = max(int(self.blocks(passes).max()) for passes in self.parts())
        return peak + int(self._prompt_blocks.max()) <= rules.settings.num_blocks - rules.pool_rules.null_blocks

    def start_ns(self, passes: Ints) -> Ints:
        return np.maximum(self.scheduled_ns[passes], _before(self.end_ns, passes))

    def steps(self, passes: Ints) -> Ints:
        return self.end_step[passes] - _before(self.end_step, passes)

    def log_columns(self, passes: Ints) -> dict[str, Ints]:
        """The columns that `StepLog.add` takes, for these passes."""
        decoders = self._column["decoders"][passes]
        prefill_rows = self._prefilled[passes] - _before(self._prefilled, passes)
        prompts_before = self.first_token_in.searchsorted(passes)
        admitted = self.admitted_in.searchsorted(passes + self._is_followed[passes], "right")
        none = np.zeros(len(passes), np.int64)
        return {
            "start_ns": self.start_ns(passes),
            "end_ns": self.end_ns[passes],
            "steps": self.steps(passes),
            "decoders": decoders,
            "decode_rows": decoders,
            "prefill_rows": prefill_rows,
            "last_chunks": self.first_token_in.searchsorted(passes, "right") - prompts_before,
            "prefills": self.admitted_in.searchsorted(passes, "right") - prompts_before,
            "image_tokens": none,
            "preemptions": none,
            "limit": self._column["limit"][passes],
            "running": admitted - self._ended_in.searchsorted(passes),
            "queue": self._queued_ns.searchsorted(self.end_ns[passes]) - admitted,
            "blocks": self.blocks(passes),
        }

    def as_steps(self, passes: Ints, stages: int) -> list[Step]:
        """`Step` records for the dashboard. The steps of one pass are given equal durations."""
        known = self.log_columns(passes) | {name: column[passes] for name, column in self._column.items()}
        known["gpu_free_ns"] = _before(self.end_ns, passes)
        known["first_prompt"] = self.first_token_in.searchsorted(passes)
        known["into_prompt"] = _before(self._prefilled, passes) - self._prompt_starts[known["first_prompt"]]
        rows = zip(*(column.tolist() for column in known.values()))
        return [self._step(dict(zip(known, row)), stages) for row in rows]

    def _step(self, row: dict[str, int], stages: int) -> Step:
        chunks = []
        start = row["into_prompt"]
        left = row["prefill_rows"]
        for place in range(row["first_prompt"], row["first_prompt"] + row["prefills"]):
            input_len = self.loop.traffic.input_len[place]
            rows = min(left, input_len - start)
            chunks.append(Chunk(self.indexes[place], 0, start, rows, (), samples=start + rows == input_len))
            left -= rows
            start = 0
        batch = Batch(tuple(chunks), limit=Limit(row["limit"]), cohort=CohortRows(row["decoders"], row["context"], 0))
        return Step(
            replica=self.replica,
            number=row["end_step"] - row["steps"],
            batch=batch,
            cost=self.loop.pricer.price(batch),
            output=StepOutput({}, {}),
            cohort=None,
            usage=Usage(row["running"], row["queue"], row["blocks"]),
            finished=(),
            scheduled_ns=row["scheduled_ns"],
            start_ns=row["start_ns"],
            end_ns=row["end_ns"],
            durations=[(row["end_ns"] - row["start_ns"]) // row["steps"]] * row["steps"],
            hidden_host_ns=0,
            previous_ends=[row["host_free_ns"], *[row["gpu_free_ns"]] * (stages - 1)],
        )
