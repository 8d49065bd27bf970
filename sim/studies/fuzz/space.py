"""What a user's scenario leaves open."""

from operator import attrgetter

from sim.assembly.setup import resolve
from sim.assembly.simulation import build_workload
from sim.core.records import Batch, Chunk
from sim.cost.steps import StepPricer
from sim.io.documents import Overrides
from sim.models.embedded import is_embedded
from sim.scenario import loading
from sim.scenario.engine_file import read_engine
from sim.scenario.schema import Scenario
from sim.scheduling.user import can_abort
from sim.workload.spec import RequestSpec

_MODEL_WITH_IMAGES = "Qwen2.5-VL-7B-Instruct"
LONGEST = 320  # tokens of a request, however large the blocks that the user fixes
_SOURCES = ("trace", "prompts", "requests")


class Space:
    def __init__(self, scenario: Scenario) -> None:
        self.given = loading.given_keys(scenario)
        self.files = loading.files_named(scenario)
        self.base = dict(self.given)
        """What every case starts from."""
        setup = resolve(scenario)
        self.is_vllm_class = setup.classes.vllm is not None
        self.is_built_in = setup.classes.any_scheduler is None
        self.asynchronous = bool(setup.scenario.engine.async_scheduling)
        file = read_engine(scenario.engine)
        # A `sim.Scheduler` need not take images, so it gets them only if the scenario asks.
        wants_images = setup.classes.scheduler is None or scenario.workload.images_per_request != 0
        if wants_images and "model" not in self.given and not file.model:
            self.base["model"] = _MODEL_WITH_IMAGES
            setup = resolve(loading.build(self.base, {}, "scenario"))
        self.takes_images = setup.deployment.model.vision is not None and is_embedded(scenario.numerics.model)
        self.has_draft_head = is_embedded(scenario.numerics.model) or scenario.mode == "timing"

        self.fixed: Overrides = dict(loading.leaves(self.given | {"engine": loading.given_keys(file.engine)}))
        """By dotted key. Those of an engine file are among them."""
        if scenario.engine.file:
            self.fixed.setdefault("engine.scheduler", setup.scenario.engine.scheduler)
        for key in ("engine.block_size", "engine.max_num_seqs", "engine.max_num_batched_tokens"):
            if key in self.fixed:  # perhaps as null
                self.fixed[key] = attrgetter(key)(setup.scenario)
        self.speculates = scenario.engine.speculation is not None

        self.requests: list[RequestSpec] = []
        """The user's own, if the scenario lists them or names a file."""
        if any(getattr(scenario.workload, name) for name in _SOURCES):
            self.requests = build_workload(scenario).specs
        cost = StepPricer(setup.cost).price(Batch(decodes=(Chunk(0, 0, 1, 1, ((),)),)))
        self.step_s = (cost.host_ns + cost.base_ns) / 1e9
        """About how long a small step takes."""
        self.token_gb = setup.deployment.stored_bytes_per_token / 1e9
        self.can_abort = setup.classes.scheduler is None or can_abort(setup.classes.scheduler)

    def longest(self, block: int, drafts: int) -> int:
        """The most tokens of a request that the user's keys allow."""
        longest: int = min(self.fixed.get("engine.max_model_len") or LONGEST, LONGEST)
        if blocks := self.fixed.get("engine.num_gpu_blocks_override"):
            longest = min(longest, (blocks - 1) * block - 2 * drafts)
        return longest
