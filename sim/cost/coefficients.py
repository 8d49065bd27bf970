"""The coefficients that turn a card's peaks into times, and the file that holds a fitted set of them.

An unset coefficient leaves the model as it is without it, so a profile keeps its predictions when one is added.
"""

from collections.abc import Sequence
from math import ceil, floor
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, ValidationInfo, field_validator

from sim.io import markup
from sim.scenario.loading import validated
from sim.scenario.schema import Section, Share, key

PROFILE_VERSION = 1
Efficiency = Annotated[float, Field(ge=1e-3, le=1.5)]
Overhead = Annotated[float, Field(ge=0, le=1e7)]
Range = Annotated[list[Annotated[int, Field(ge=1, le=10**12)]], Field(min_length=2, max_length=2)]


class Coefficients(Section):
    # Matrix products.
    bandwidth_efficiency: Efficiency = key(0.85, "Share of peak bandwidth when reading weights.")
    compute_efficiency: Efficiency = key(0.65, "Share of the 16-bit peak in matrix products.")
    compute_8bit_efficiency: Efficiency = key(0.55, "Share of the 8-bit peak, quantising the inputs included.")
    compute_4bit_efficiency: Efficiency | None = key(None, "Share of the 4-bit peak. Null: as for 8 bits.")
    weight_only_efficiency: Efficiency | None = key(
        None, "Share of peak bandwidth for weights that are widened to 16 bits. Null: as for others."
    )
    activation_efficiency: Efficiency | None = Field(
        None, description="Share of peak bandwidth in norms and logits. Null: as for weights.", validate_default=True
    )
    overlap_norm: Annotated[float, Field(ge=1, le=8)] = key(3.0, "A product takes this norm of reading and computing.")

    # Routed experts.
    expert_bandwidth_efficiency: Efficiency | None = key(None, "When reading experts. Null: as for other weights.")
    expert_compute_efficiency: Efficiency | None = key(None, "In 16-bit experts. Null: as in other products.")
    expert_8bit_efficiency: Efficiency | None = key(None, "The same in 8 bits.")
    expert_4bit_efficiency: Efficiency | None = key(None, "The same in 4 bits.")
    expert_row_passes: Overhead = key(0.0, "Times that a routed row crosses memory, to be sorted and summed.")
    routing_skew: Annotated[float, Field(ge=0, le=10)] = key(0.0, "Variance of experts' popularity; its mean is 1.")

    # Attention.
    kv_efficiency: Efficiency = key(0.85, "Share of peak bandwidth when reading 16-bit KV.")
    kv_8bit_efficiency: Efficiency = key(0.6, "The same for quantised KV, which must be converted as it is read.")
    latent_kv_efficiency: Efficiency | None = key(None, "The same for MLA's cache. Null: as for other KV.")
    attention_efficiency: Efficiency = key(0.5, "Share of the 16-bit peak in attention.")
    attention_8bit_efficiency: Efficiency | None = key(None, "The same with quantised KV. Null: as without.")
    sparse_attention_efficiency: Efficiency | None = key(None, "The same over chosen keys. Null: as over all.")
    recurrent_efficiency: Efficiency | None = key(None, "The same in linear and Mamba layers. Null: as in attention.")

    # Links.
    link_efficiency: Efficiency = key(0.75, "Share of the link's bandwidth in collectives.")
    all_reduce_us: Overhead = key(8.0, "Latency of a collective, for each doubling of the GPUs.")
    collective_us: Overhead = key(0.0, "More latency, whatever the number of cards.")
    large_collective_us: Overhead = key(0.0, "More for each doubling, once the data is too large to send in one shot.")
    all_to_all_efficiency: Efficiency | None = key(None, "When sending tokens to experts. Null: as in collectives.")
    all_to_all_us: Overhead = key(0.0, "More latency in a layer that does so.")

    # Small kernels.
    layer_us: Overhead = key(30.0, "Small kernels and gaps in a layer.")
    quantise_8bit_us: Overhead = key(0.0, "More in a layer that quantises its inputs to 8 bits.")
    quantise_4bit_us: Overhead = key(0.0, "The same for 4 bits.")
    qk_norm_us: Overhead = key(0.0, "More in a layer that normalises its queries and keys.")
    expert_layer_us: Overhead = key(0.0, "More in a layer with routed experts.")
    expert_8bit_us: Overhead = key(0.0, "More if those run in 8 bits, with a scale for each block.")
    expert_4bit_us: Overhead = key(0.0, "More if they run in 4 bits.")
    expert_weight_only_us: Overhead = key(0.0, "More if their weights are widened to 16 bits.")
    expert_us: Overhead = key(0.0, "More for each expert of which a GPU reads a part.")
    shared_expert_us: Overhead = key(0.0, "More in a layer with shared experts beside them.")
    latent_layer_us: Overhead = key(0.0, "More in a layer with MLA.")
    sparse_layer_us: Overhead = key(0.0, "More in a layer with sparse attention.")
    recurrent_layer_us: Overhead = key(0.0, "More in a linear or Mamba layer.")

    # The engine.
    eager_layer_us: Overhead = key(0.0, "CPU time to launch a layer's kernels outside a CUDA graph.")
    eager_experts_us: Overhead = key(0.0, "More for routed experts.")
    eager_mixer_us: Overhead = key(0.0, "More for MLA, sparse attention or a recurrence.")
    step_us: Overhead = key(1000.0, "Host time a step.")
    sequence_us: Overhead = key(30.0, "Host time for each sequence that samples.")
    gap_us: Overhead = key(0.0, "Time a step that asynchronous scheduling cannot hide.")
    sample_us: Overhead = key(0.0, "The same for each sequence that samples.")
    draft_us: Overhead = key(200.0, "Preparing and sampling one draft forward.")
    draft_sequence_us: Overhead = key(0.0, "More for each sequence in it.")
    verify_us: Overhead = key(0.0, "Verifying one sequence's drafts.")
    ngram_us: Overhead = key(0.0, "Searching one sequence for n-grams, when they supply every draft.")

    # Before the engine's queue.
    frontend_ms: Overhead = key(10.0, "From sending a request to the engine's queue.")
    frontend_steps: Overhead = key(0.0, "More, in decode steps: engines poll for requests and send tokens in groups.")
    handover_ms: Overhead = key(0.0, "More when prefill and decode are apart.")

    @field_validator("activation_efficiency")
    @classmethod
    def _as_for_weights(cls, value: float | None, info: ValidationInfo) -> float | None:
        """Filled in here, so that a report never counts this time as reading weights."""
        return value or info.data.get("bandwidth_efficiency")


SHAPES = ("overlap_norm", "routing_skew")
"""No time is proportional to these, so a fit leaves them as they are."""
ENGINE_TIMES = (
    *("eager_layer_us", "eager_experts_us", "eager_mixer_us", "step_us", "sequence_us", "gap_us", "sample_us"),
    *("draft_us", "draft_sequence_us", "verify_us", "ngram_us", "frontend_ms", "frontend_steps", "handover_ms"),
)
"""These belong to the engine's own code, and the others to kernels."""


class Load(NamedTuple):
    """A run's means."""

    input_len: float
    output_len: float
    concurrency: float  # requests in flight on an engine


class Loads(Section):
    """The lowest and highest of each figure of `Load`, among the runs of a fit."""

    input_len: Range
    output_len: Range
    concurrency: Range

    @classmethod
    def spanning(cls, loads: Sequence[Load]) -> "Loads":
        return cls(**{name: [floor(min(seen)), ceil(max(seen))] for name, seen in zip(Load._fields, zip(*loads))})


class Profile(Section):
    """A calibration file."""

    format_version: int = PROFILE_VERSION
    fitted_to: str = ""
    hardware: str = ""
    models: list[str] = []  # noqa: RUF012 - these four say what was measured
    schedulers: list[str] = []  # noqa: RUF012
    deployments: list[str] = []  # noqa: RUF012
    loads: Loads | None = None
    coefficients: Coefficients = Field(default_factory=Coefficients)
    host_time_hidden: bool = False  # the measured engine scheduled asynchronously
    context_skew: Share = 0.0  # how far decode attention moves from the mean context towards the longest
    unfixed: list[str] = []  # noqa: RUF012
    tpot_error: Overhead | None = None  # median relative errors on held-out measurements
    ttft_error: Overhead | None = None


def load_profile(path: Path) -> Profile:
    data = markup.read_mapping(path)
    markup.check_version(path, data.get("format_version"), PROFILE_VERSION)
    return validated(Profile, data, str(path))
