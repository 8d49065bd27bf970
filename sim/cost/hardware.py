"""Cards, and the coefficients that turn their peaks into step times."""

import functools
from pathlib import Path
from typing import Annotated

from pydantic import Field

from sim.core.errors import InputError, brief, suggest
from sim.cost.precision import Arithmetic
from sim.io import files
from sim.io.documents import Document
from sim.scenario.loading import validated
from sim.scenario.schema import Cards, Section, Share, key

PRESETS = Path(__file__).with_name("presets")
PROFILE_VERSION = 1
# Cards with a lower peak come nearer to it. This is an assumption, between the fits for the H100 and the RTX cards.
_SLOW_CARD_TFLOPS, _SLOW_CARD_EFFICIENCIES = 500, {"compute_efficiency": 0.7, "compute_8bit_efficiency": 0.6}
Rate = Annotated[float, Field(ge=1e-3, le=1e9)]
Efficiency = Annotated[float, Field(ge=1e-3, le=1.5)]
Overhead = Annotated[float, Field(ge=0, le=1e7)]


class Coefficients(Section):
    bandwidth_efficiency: Efficiency = key(0.85, "Share of peak bandwidth when reading weights.")
    kv_efficiency: Efficiency = key(0.85, "Share of peak bandwidth when reading 16-bit KV.")
    kv_8bit_efficiency: Efficiency = key(0.6, "The same for quantised KV, which must be converted as it is read.")
    compute_efficiency: Efficiency = key(0.65, "Share of the 16-bit peak in matrix products.")
    compute_8bit_efficiency: Efficiency = key(0.55, "Share of the 8-bit peak, quantising the inputs included.")
    attention_efficiency: Efficiency = key(0.5, "Share of the 16-bit peak in attention.")
    link_efficiency: Efficiency = key(0.75, "Share of the link's bandwidth in collectives.")
    all_reduce_us: Overhead = key(8.0, "Latency of a collective, for each doubling of the cards.")
    layer_us: Overhead = key(30.0, "Small kernels and gaps in a layer.")
    step_us: Overhead = key(1000.0, "Host time a step.")
    sequence_us: Overhead = key(30.0, "Host time for each sequence that samples.")
    draft_us: Overhead = key(200.0, "Preparing and sampling one draft forward.")
    frontend_ms: Overhead = key(10.0, "From sending a request to the engine's queue.")


class Profile(Section):
    """A calibration file."""

    format_version: int = PROFILE_VERSION
    fitted_to: str = ""
    hardware: str = ""
    models: list[str] = []  # noqa: RUF012 - those that were measured
    coefficients: Coefficients = Field(default_factory=Coefficients)
    host_time_hidden: bool = False  # the measured engine scheduled asynchronously
    context_skew: Share = 0.0  # how far decode attention moves from the mean context towards the longest
    unfixed: list[str] = []  # noqa: RUF012
    tpot_error: Overhead | None = None  # median relative errors on held-out measurements
    ttft_error: Overhead | None = None


class Hardware(Section):
    name: str = key("", "Defaults to the file's name.")
    source: str = key("", "Where the figures come from.")
    memory_gb: Rate = key(..., "Usable memory, in 10^9 bytes.")
    bandwidth_gb_s: Rate = key(..., "Peak memory bandwidth.")
    tflops: Rate = key(..., "Dense 16-bit peak.")
    tflops_fp8: Rate | None = key(None, "Dense FP8 peak, if it has one.")
    tflops_int8: Rate | None = key(None, "Dense INT8 peak, if it has one.")
    tflops_fp4: Rate | None = key(None, "Dense FP4 peak, if it has one.")
    link_gb_s: Rate = key(32.0, "One way, between cards of a node.")
    network_gb_s: Rate = key(50.0, "One way, from a node to the others.")
    cards_per_node: Cards = key(8, "Cards that the link joins.")
    mixed_query_tile: Cards = key(1, "Query rows that vLLM's attention pads a decoder to beside longer ones.")
    xpu: bool = key(False, "With plain keys, FastDeploy's budget then defaults to `max_model_len`.")

    def peak_tflops(self, arithmetic: Arithmetic) -> float | None:
        """None if products of such weights run in 16 bits here."""
        if arithmetic == "mxfp4":  # its inputs are in 8 bits, on a card that reads 4-bit weights directly
            return self.tflops_fp8 if self.tflops_fp4 else None
        return {"fp8": self.tflops_fp8, "int8": self.tflops_int8, "fp4": self.tflops_fp4}.get(arithmetic)


@functools.cache
def hardware_presets() -> dict[str, Document]:
    return dict(files.read_packaged(PRESETS / "hardware.yaml"))


def load_hardware(name: str) -> Hardware:
    if (path := Path(name)).is_absolute():
        return validated(Hardware, {"name": path.stem} | files.read_mapping(path), name)
    if (preset := name.lower().removesuffix("_sxm")) in hardware_presets():
        return Hardware(name=preset, **hardware_presets()[preset])
    raise InputError(f"hardware: no preset or file is called {brief(name)}. {suggest(name, hardware_presets())}")


@functools.cache
def _shipped() -> dict[str, Document]:
    return dict(files.read_packaged(PRESETS / "coefficients.yaml"))


def shipped_profile(name: str) -> Profile:
    """The coefficients fitted for this preset, over the H100's, which stand in for any that were not."""
    fallback = _shipped()["h100"]["coefficients"]
    if load_hardware(name).tflops < _SLOW_CARD_TFLOPS:
        fallback = fallback | _SLOW_CARD_EFFICIENCIES
    own = _shipped().get(name.lower().removesuffix("_sxm"), {})
    return Profile.model_validate(own | {"coefficients": fallback | own.get("coefficients", {})})


def load_profile(path: Path) -> Profile:
    data = files.read_mapping(path)
    files.check_version(path, data.get("format_version"), PROFILE_VERSION)
    return validated(Profile, data, str(path))
