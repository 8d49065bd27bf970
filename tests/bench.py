"""A built-in scheduler with no SimPy environment, for schedules that are worked by hand."""

from sim.core.records import Request, StepOutput
from sim.core.settings import EngineSettings
from sim.kv.content import prompt_content
from sim.scheduling.builtin import BuiltinScheduler
from sim.scheduling.parts import SchedulerParts
from sim.scheduling.user_policy import ordering_for
from sim.workload.spec import RequestSpec, output_segment


class Bench:
    def __init__(self, specs, blocks=100, k=0, scheduler="fastdeploy", policy="fcfs", **keys):
        defaults = {"block_size": 16, "max_num_seqs": 8, "max_num_batched_tokens": 64, "enable_prefix_caching": True}
        settings = EngineSettings(
            num_blocks=blocks,
            num_speculative_tokens=k,
            lookahead_slots=max(0, k - 1),
            draft_model=k > 0,
            rules=scheduler,
            **defaults | keys,
        )
        self.k = k
        self.scheduler = BuiltinScheduler(settings, SchedulerParts(), ordering_for(policy, None), numbered=True)
        for index, lengths in enumerate(specs):
            spec = RequestSpec(index, 0, *lengths)
            content = (*prompt_content(spec), output_segment(index, spec.output_len))
            self.scheduler.add(Request(index, 0, spec.input_len, spec.output_len, 0, spec.images, content))

    def step(self):
        """Prefills as (request, start, rows), and decoders. No draft is accepted."""
        self.batch = batch = self.scheduler.schedule()
        sampling = [chunk.request for chunk in batch.prefills + batch.decodes if chunk.samples]
        self.scheduler.update(batch, StepOutput(dict.fromkeys(sampling, (0,)), dict.fromkeys(sampling, (0,) * self.k)))
        return [(c.request, c.start, c.rows) for c in batch.prefills], [c.request for c in batch.decodes]

    @property
    def held(self):
        return self.scheduler.usage().blocks
