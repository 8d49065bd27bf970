"""Every scenario key, with its type, range and meaning."""

import json
import math
import re
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from sim.core import limits


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _human_length(value: Any) -> Any:
    """As in vLLM: 32k is 32,000 and 32K is 32,768."""
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([kKmM])\s*", value)):
        return round(float(match[1]) * {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]])
    return _not_bool(value)


def _ordered(value: float | tuple[float, float]) -> float | tuple[float, float]:
    if isinstance(value, tuple) and value[0] > value[1]:
        raise ValueError("should be [low, high], with low first")
    return value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str | int | float) else value


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value


Number = BeforeValidator(_not_bool)
Lower = BeforeValidator(_lower)
Listed = BeforeValidator(_listed)
Count = Annotated[int, Field(ge=1, le=limits.REQUESTS), Number]
Cards = Annotated[int, Field(ge=1, le=1024), Number]
Length = Annotated[int, Field(ge=0, le=limits.TOKENS), BeforeValidator(_human_length)]
Size = Annotated[int, Field(ge=1, le=limits.TOKENS), BeforeValidator(_human_length)]
Images = Annotated[int, Field(ge=0, le=limits.IMAGES_PER_REQUEST), Number]
Positive = Annotated[float, Field(gt=0, le=1e12), Number]
Milliseconds = Annotated[float, Field(ge=0, le=1e8), Number]
Seconds = Annotated[float, Field(ge=0, le=limits.SECONDS), Number]
Turns = Annotated[int, Field(ge=1, le=limits.TURNS), Number]
Temperature = Annotated[float, Field(ge=0, le=100), Number]
Bandwidth = Annotated[float, Field(ge=1e-6, le=1e9), Number]
Share = Annotated[float, Field(ge=0, le=1), Number]
Fraction = Annotated[float, Field(gt=0, le=1), Number]
Pixels = Annotated[str, Field(pattern=r"^[1-9]\d{0,5} ?[x×] ?[1-9]\d{0,5}$")]
Ordered = AfterValidator(_ordered)
Grid = dict[str, Annotated[list[Any], Field(min_length=1), Listed]]

ENGINE_NAMES = {"fastdeploy": "FastDeploy", "vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}
BLOCK_SIZES = {"fastdeploy": 64, "vllm": 16, "sglang": 1, "trtllm": 32}


def key(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", validate_assignment=True, allow_inf_nan=False, defer_build=True)

    def changed(self, *names: str) -> list[str]:
        """Those of these keys that differ from their defaults."""
        return [name for name in names if getattr(self, name) != type(self).model_fields[name].default]


class Speculation(Section):
    method: Annotated[Literal["mtp", "ngram", "eagle3"], Lower] = key("mtp", "`eagle3` needs timing mode.")
    num_speculative_tokens: Annotated[int, Field(ge=0, le=16), Number] = key(1, "Drafts a round; 0 is none.")
    num_model_steps: Annotated[int, Field(ge=1, le=16), Number] | None = key(
        None, "Draft forwards a round; n-grams fill the rest. Null: one for each draft."
    )
    verify_strategy: Annotated[Literal["target_match", "greedy", "top_p", "rejection"], Lower] = key(
        "target_match", "Numeric mode: how drafts are verified."
    )
    top_p: Fraction = key(0.8, "The mass of the set that `top_p` verification accepts from.")
    max_candidate_len: Count = key(5, "The most tokens in that set.")
    max_ngram_size: Cards = key(5, "The longest suffix that `ngram` looks for.")
    acceptance: Annotated[list[Share], Listed] | None = key(
        None, "Timing mode: the share of rounds that accept each position. It never rises."
    )
    acceptance_length: Annotated[float, Field(ge=1), Number] | None = key(None, "Or the mean tokens a round.")
    accept_ratio: Annotated[float, Field(ge=0, lt=1), Number] | None = key(None, "Or the figure in FastDeploy's log.")
    accept_ratio_per_head: Annotated[list[Share], Listed] | None = key(
        None, "Or the list in FastDeploy's log: each position, given the one before."
    )

    @model_validator(mode="after")
    def _one_acceptance(self) -> Self:
        k, given = self.num_speculative_tokens, self.acceptance_keys
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} say the same thing; keep one")
        for name, shares in (("acceptance", self.acceptance), ("accept_ratio_per_head", self.accept_ratio_per_head)):
            if shares is not None and len(shares) < k:
                raise ValueError(f"{name} needs an entry for each of the {k} draft positions")
        if any(later > earlier for earlier, later in pairwise(self.acceptance or [])):
            raise ValueError("acceptance is unconditional, so it never rises; give such rates as accept_ratio_per_head")
        if k and (self.acceptance_length or 1) > k + 1:
            raise ValueError(f"acceptance_length is at most {k + 1} with {k} draft tokens")
        if k and (self.accept_ratio or 0) > k / (k + 1):
            raise ValueError(
                f"accept_ratio is 1 - steps/tokens, at most {k / (k + 1):.3g} with {k} draft tokens; "
                "give a share of drafts accepted as acceptance"
            )
        return self

    @property
    def acceptance_keys(self) -> list[str]:
        names = ("acceptance", "acceptance_length", "accept_ratio", "accept_ratio_per_head")
        return [name for name in names if getattr(self, name) is not None]


class Engine(Section):
    file: str | None = key(None, "An engine's YAML file or launch line. Keys here override it.")
    scheduler: Annotated[Literal["fastdeploy", "vllm", "sglang", "trtllm"], Lower] = key(
        "fastdeploy", "Whose scheduling rules and defaults apply."
    )
    scheduler_cls: str | None = key(None, "`FILE.py:CLASS` or `module:CLASS`: a vLLM scheduler, or a `sim.Scheduler`.")
    policy: str | None = key(None, "`FILE.py:CLASS`: a `sim.Policy` for the built-in scheduler.")
    scheduling_policy: Annotated[Literal["fcfs", "priority"], Lower] = key(
        "fcfs", "With `priority`, lower numbers are admitted first and preempted last."
    )
    max_model_len: Size | None = key(None, "Null: the model's limit, or what the pool holds if less.")
    truncate_outputs: bool = key(False, "Cut an output that would pass `max_model_len`, instead of rejecting it.")
    max_num_seqs: Annotated[int, Field(ge=1, le=65_536), Number] | None = key(None, "Requests run at once.")
    max_num_batched_tokens: Size | None = key(None, "The token budget of a step.")
    max_prefill_batch: Count = key(3, "FastDeploy's `MAX_PREFILL_NUM`: requests taken in at a time.")
    max_prefills_per_step: Count | None = key(None, "Prefill chunks in a step.")
    max_mm_prefills_per_step: Count | None = key(None, "Prefill chunks with image tokens in a step.")
    long_prefill_token_threshold: Length = key(0, "vLLM: the largest chunk; 0 is no limit.")
    disable_chunked_mm_input: bool = key(False, "vLLM: never cut an image that a chunk could hold.")
    enable_chunked_prefill: bool | None = key(
        None, "Split long prompts. Null: off for TensorRT-LLM, on for a vLLM class."
    )
    scheduler_recv_interval: Count = key(1, "SGLang: decode steps between its looks for new requests.")
    enable_output_caching: bool = key(True, "FastDeploy: keep output blocks in the prefix cache.")
    enc_dec_block_num: Cards = key(2, "FastDeploy: blocks that a decoder adds at a time.")
    prealloc_dec_block_slot_num_threshold: Length = key(12, "FastDeploy: free slots at which it adds them.")
    block_size: Annotated[int, Field(ge=1, le=65_536), Number] | None = key(None, "Tokens in a KV block.")
    gpu_memory_utilization: Fraction = key(0.9, "The share of a card's memory to use.")
    num_gpu_blocks_override: Annotated[int, Field(ge=1, lt=2**31), Number] | None = key(
        None, "Sets the pool's size directly."
    )
    kv_cache_memory_bytes: Annotated[int, Field(ge=1, le=2**50), Number] | None = key(
        None, "Or sets its memory on each card."
    )
    kv_offloading_size: Annotated[float, Field(ge=0, le=1e6), Number] | None = key(
        None, "GiB of host memory for one engine's evicted KV blocks."
    )
    kv_offloading_ratio: Annotated[float, Field(ge=0, le=1e4), Number] | None = key(
        None, "Or that memory as a multiple of the pool."
    )
    enable_prefix_caching: bool = key(True, "Reuse full blocks of equal prefixes.")
    encoder_cache_size: Size | None = key(None, "Image tokens whose features are kept. Null: the budget.")
    async_scheduling: bool | None = key(None, "Schedule a step while the last runs. Null: by the engine or profile.")
    cudagraph_capture_sizes: Annotated[list[Size], Listed] = key([], "Pad a step's tokens to the next size.")
    enforce_eager: bool = key(False, "Use no CUDA graphs, so that the CPU launches every kernel.")
    tensor_parallel_size: Cards = key(1, "Cards that share each layer.")
    pipeline_parallel_size: Cards = key(1, "Stages that the layers are divided into, each on its own cards.")
    data_parallel_size: Cards = key(1, "Engines in a replica, each with its own scheduler.")
    enable_expert_parallel: bool = key(False, "Spread whole experts over a replica's cards.")
    expert_parallel_size: Cards | None = key(
        None, "Or the GPUs to spread them over. The rest of their split is by tensor."
    )
    dtype: Annotated[str, Lower] = key("auto", "Of what is not quantised: `auto` (16 bits), or `float32`.")
    quantization: Annotated[str, Lower] | None = key(None, "`fp8`, `wint8`, `wint4`... Null: the model's own.")
    kv_cache_dtype: Annotated[str, Lower] = key("auto", "`auto` (the model's own), `bf16`, `fp8`, `int8`, `int4`...")
    speculative_config: Annotated[Speculation | None, BeforeValidator(_from_json)] = key(None, "Null: no speculation.")

    @property
    def speculation(self) -> Speculation | None:
        """The speculative config, if it drafts anything."""
        config = self.speculative_config
        return config if config and config.num_speculative_tokens else None

    @property
    def attention_ranks(self) -> int:
        """Engines that share their experts. SGLang and TensorRT-LLM call that data-parallel attention."""
        return self.data_parallel_size if self.enable_expert_parallel or self.expert_parallel_size else 1


class Prefill(Engine):
    """What `cluster.prefill` may hold."""

    hardware: str = key("h100", "A preset, or a file.")


def _prefill_keys(value: Any) -> dict[str, Any]:
    """Only the keys that are given: the others follow the decode replicas."""
    return Prefill.model_validate({} if value is None else value).model_dump(exclude_unset=True)


class Frontend(Section):
    latency_ms: Milliseconds | None = key(None, "From sending to the engine's queue. Null: the profile's.")
    image_ms: Milliseconds = key(0.0, "CPU time to prepare one image.")
    workers: Count | None = key(None, "Requests whose images are prepared at once. Null: no limit.")

    @property
    def latency_ns(self) -> int:
        return round((self.latency_ms or 0) * 1e6)


class ListedRequest(Section):
    input_len: Length = key(..., "Prompt tokens, images included.")
    output_len: Length = key(..., "Output tokens.")
    arrival_s: Seconds = key(0.0, "When it is sent.")
    id: Annotated[int, Field(ge=0)] | None = key(None, "Keys its text and noise. Null: its place in the list.")
    shared_prefix_len: Length = key(0, "Leading text that it shares with others.")
    hash_ids: list[int] = key([], "Content ids, of `hash_block_size` tokens each.")
    image_tokens: list[Size | Pixels] = key([], "Each image's size, in tokens or as `WIDTHxHEIGHT`.")
    image_ids: list[int] = key([], "Equal ids of equal size are one image.")
    image_offsets: list[Length] = key([], "Text tokens before each image. Default: the shared prefix.")
    prompt: str | None = key(None, "Text to tokenise, which then sets the length.")
    priority: Annotated[int, Field(gt=-(10**18), lt=10**18), Number] = key(0, "Lower numbers go first.")
    session: Annotated[int, Number] | str | None = key(None, "Requests with one name are its turns, in this order.")
    think_time_s: Seconds = key(0.0, "From the answer of the turn before to this turn.")
    history: Annotated[Literal["all", "prompt", "none"], Lower] = key("all", "What it holds of the turn before.")
    abort_after_s: Seconds | None = key(None, "Its client leaves this long after sending it.")
    temperature: Temperature | None = key(None, "Null: `numerics.temperature`.")


TraceColumn = Literal[
    "arrival",
    "input_len",
    "output_len",
    "hash_ids",
    "image_tokens",
    "image_ids",
    "num_images",
    "priority",
    "cached_tokens",
    "session",
    "delay",
    "chat_id",
    "parent_chat_id",
]


class Workload(Section):
    trace: str | None = key(None, "A request log. Its format is recognised from its content.")
    limit: Count | None = key(None, "The first N requests.")
    time_scale: Annotated[float, Field(ge=0, le=1e9), Number] = key(1.0, "0.5 halves the gaps.")
    hash_block_size: Size | None = key(None, "Tokens that one of `hash_ids` stands for. Null: inferred.")
    columns: dict[TraceColumn, str] = key({}, "The trace's own names for our columns, as in `{arrival: ts}`.")
    time_unit: Literal["s", "ms", "us", "ns"] | None = key(None, "Of numeric times. Null: the format's.")
    date_order: Literal["day_first", "month_first"] | None = key(None, "Settles dates such as 01/02/2024.")
    skip_bad_rows: bool = key(False, "Leave out a trace's rows that cannot be read, and count them.")
    prompts: str | None = key(None, 'JSON Lines of `{"prompt": text}`, tokenised as given.')
    requests: list[ListedRequest] = key([], "Requests written out one by one.")
    num_prompts: Count = key(64, "From here on: a synthetic workload, or what a file lacks.")
    request_rate: Annotated[float, Field(gt=0, allow_inf_nan=True), Number] = key(
        math.inf, "Requests a second; `.inf` sends all at once."
    )
    burstiness: Annotated[float, Field(ge=1e-3, le=1e9), Number] = key(1.0, "Gamma shape of gaps; 1 is Poisson.")
    max_concurrency: Count | None = key(None, "A closed loop of this many clients, for any workload.")
    input_len: Annotated[Length | tuple[Length, Length], Ordered] = key(256, "Text tokens, or `[low, high]`.")
    output_len: Annotated[Length | tuple[Length, Length], Ordered] = key(64, "The same; generated in full.")
    shared_prefix_len: Length = key(0, "Leading tokens that all requests share, within `input_len`.")
    images_per_request: Annotated[Images | tuple[Images, Images], Ordered] = key(0, "A number or a range.")
    image_tokens: Annotated[Size | tuple[Size, Size], Ordered] = key(64, "Tokens an image; adds to the input.")
    image_pixels: Annotated[list[Pixels], Listed] = key([], "Or sizes to draw from, such as `[1280x720]`.")
    distinct_images: Count | None = key(None, "Draw images from this many. Null: all differ.")
    turns: Annotated[Turns | tuple[Turns, Turns], Ordered] = key(1, "Each of `num_prompts` begins this many turns.")
    think_time_s: Annotated[Seconds | tuple[Seconds, Seconds], Ordered] = key(0.0, "From an answer to the next turn.")
    abort_share: Share = key(0.0, "The share of requests whose client leaves, at a random moment.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if len(given := [name for name in ("trace", "prompts", "requests") if getattr(self, name)]) > 1:
            raise ValueError(f"{' and '.join(given)} both give the requests; keep one")
        return self


class Numerics(Section):
    model: str = key("embedded", "Or `embedded-hybrid`, or a Hugging Face name or folder.")
    temperature: Temperature = key(0.7, "0 is greedy.")
    kv_cache_dtype: Annotated[Literal["fp8", "int8"] | None, Lower] = key(None, "Quantise the numeric model's KV.")
    attention: str | None = key(None, "`FILE.py:FUNC`, used in place of the built-in kernel.")
    compiled: bool | None = key(None, "Use the `fast` extra's attention. Null: in long runs, if it is installed.")
    logit_tolerance: Positive = key(1e-3, "The largest difference from the reference that passes.")
    max_minutes: Positive = key(60.0, "A run that is estimated to take longer is refused.")


class Slo(Section):
    ttft_ms: Positive | None = key(None, "A request's longest time to its first token.")
    tpot_ms: Positive | None = key(None, "Its longest mean time an output token.")
    e2el_ms: Positive | None = key(None, "Its longest time from end to end.")
    attainment: Fraction = key(0.99, "The share of requests that must meet every bound.")

    @property
    def bounds(self) -> dict[str, float]:
        return {name: ms for name in ("ttft_ms", "tpot_ms", "e2el_ms") if (ms := getattr(self, name))}


class Cluster(Section):
    replicas: Annotated[int, Field(ge=1, le=limits.ENGINES), Number] = key(
        1, "Replicas; the decode replicas when prefill is apart."
    )
    prefill_replicas: Annotated[int, Field(ge=0, le=limits.ENGINES), Number] = key(0, "Replicas that only prefill.")
    prefill: Annotated[dict[str, Any], BeforeValidator(_prefill_keys)] = key(
        {}, "Engine keys, and `hardware`, that differ on the prefill replicas."
    )
    router: Annotated[Literal["round_robin", "least_loaded", "prefix_aware", "session_aware"], Lower] = key(
        "round_robin", "How a request's replica is chosen."
    )
    cards_per_node: Cards | None = key(None, "Null: the hardware's.")
    network_gb_s: Bandwidth | None = key(None, "A node's link to the others. Null: the hardware's.")
    host_link_gb_s: Bandwidth | None = key(None, "From host memory to one GPU. Null: the hardware's.")


class Sweep(Section):
    grid: Grid = key({}, "Values for any keys, as in `{engine.max_num_seqs: [16, 64]}`.")
    seeds: Count = key(1, "Runs of each point, from `seed` up.")


class Plan(Section):
    search: Grid = key({}, "The choices, as in `sweep.grid`. Empty: layouts, splits and replica counts.")
    max_gpus: Count | None = key(None, "No choice may use more. Null: with no `search`, 64 of today's replicas.")
    prices: dict[str, Positive] = key({}, "The price of a GPU for an hour, by hardware.")


class Scenario(Section):
    """What to simulate. Every key is optional."""

    mode: Annotated[Literal["numeric", "timing"], Lower] = key("numeric", "`timing` runs no tensors.")
    seed: Annotated[int, Field(ge=0, lt=2**63), Number] = key(0, "Fixes the run.")
    model: str = key("Llama-3.1-8B", "The served model: a folder, a preset or a Hugging Face name.")
    hardware: str = key("h100", "A preset, or a file.")
    profile: str | None = key(None, "A calibration file, or a folder of operator tables.")
    engine: Engine = Field(default_factory=Engine)
    frontend: Frontend = Field(default_factory=Frontend)
    workload: Workload = Field(default_factory=Workload)
    numerics: Numerics = Field(default_factory=Numerics)
    faults: Annotated[list[str], Listed] = key([], "Parts to swap for faulty ones; `mixstep faults` lists them.")
    slo: Slo = Field(default_factory=Slo)
    cluster: Cluster = Field(default_factory=Cluster)
    sweep: Sweep = Field(default_factory=Sweep)
    plan: Plan = Field(default_factory=Plan)

    @model_validator(mode="before")
    @classmethod
    def _empty_sections(cls, data: Any) -> Any:
        """A heading with every key under it commented out reads as null."""
        if not isinstance(data, dict):
            return data
        sections = {name for name, field in cls.model_fields.items() if field.default_factory}
        return {name: value for name, value in data.items() if value is not None or name not in sections}
