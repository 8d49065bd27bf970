"""A scheduler with one mistake: it assumes that a preempted request's prompt is still cached."""

from dataclasses import dataclass

import sim


@dataclass
class Sequence:
    request: sim.Request
    computed: int = 0
    generated: int = 0
    slot: int | None = None
    decodes: bool = False

    @property
    def known(self):
        return self.request.input_len + self.generated


class TrustsTheCache(sim.Scheduler):
    def __init__(self, config, pool):
        super().__init__(config, pool)
        self.sequences = {}

    def add(self, request):
        self.sequences[request.index] = Sequence(request)

    def abort(self, index):
        if (sequence := self.sequences.pop(index, None)) and sequence.slot is not None:
            self.pool.free(sequence.request)

    def schedule(self):
        self.budget, self.prefills, self.decodes, self.preempted = self.config.max_num_batched_tokens, [], [], []
        running = [sequence for sequence in self.sequences.values() if sequence.slot is not None]
        running.sort(key=lambda sequence: (not sequence.decodes, sequence.request.output_len - sequence.generated))
        while running and self.budget:
            sequence = running.pop(0)
            while sequence.slot is not None and not self.pool.allocate(sequence.request, sequence.known):
                self.preempt(running.pop() if running else sequence)
            if sequence.slot is not None:
                self.serve(sequence)
        for sequence in [sequence for sequence in self.sequences.values() if sequence.slot is None]:
            if self.preempted or not self.budget or not self.admit(sequence):
                break
            self.serve(sequence)
        if self.prefills or self.decodes:
            return sim.Batch(self.prefills, self.decodes, preempted=self.preempted)

    def preempt(self, sequence):
        self.pool.free(sequence.request)
        sequence.slot, sequence.decodes = None, False
        self.preempted.append(sequence.request.index)

    def admit(self, sequence):
        free_slots = set(range(self.config.max_num_seqs)) - {other.slot for other in self.sequences.values()}
        sequence.computed = self.pool.reuse_prefix(sequence.request, sequence.known - 1)
        if not (free_slots and self.pool.allocate(sequence.request, sequence.known)):
            self.pool.free(sequence.request)
            return False
        if sequence.generated:  # the mistake
            block = self.config.block_size
            sequence.computed = max(sequence.computed, (sequence.request.input_len - 1) // block * block)
        sequence.slot = min(free_slots)
        return True

    def serve(self, sequence):
        left = sequence.known - sequence.computed
        rows = min(self.budget, left)
        self.budget -= rows
        tables = self.pool.block_tables(sequence.request)
        chunk = sim.Chunk(sequence.request.index, sequence.slot, sequence.computed, rows, tables, samples=rows == left)
        (self.decodes if sequence.decodes else self.prefills).append(chunk)

    def update(self, batch, output):
        for chunk in [*batch.prefills, *batch.decodes]:
            if sequence := self.sequences.get(chunk.request):
                sequence.computed += chunk.rows
                self.pool.cache(sequence.request, min(sequence.computed, sequence.request.input_len))
                if chunk.request in output.tokens:
                    sequence.generated += 1
                    sequence.decodes = True
                if sequence.generated == sequence.request.output_len:
                    self.abort(chunk.request)
                    yield chunk.request
