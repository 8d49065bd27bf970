"""Cards: their memory, peaks and links."""

import functools
from pathlib import Path
from typing import Annotated

from pydantic import Field

from sim.core.errors import InputError, brief, suggest
from sim.cost.precision import Arithmetic
from sim.io import markup
from sim.io.documents import Document
from sim.scenario.loading import validated
from sim.scenario.schema import Cards, Section, key

PRESETS = Path(__file__).with_name("presets")
Rate = Annotated[float, Field(ge=1e-3, le=1e9)]


class Hardware(Section):
    name: str = key("", "Defaults to the file's name.")
    source: str = key("", "Where the figures come from.")
    family: str = key("", "`hopper` or `blackwell`, to take the coefficients that were fitted on such cards.")
    memory_gb: Rate = key(..., "Usable memory, in 10^9 bytes.")
    bandwidth_gb_s: Rate = key(..., "Peak memory bandwidth.")
    tflops: Rate = key(..., "Dense 16-bit peak.")
    tflops_fp8: Rate | None = key(None, "Dense FP8 peak, if it has one.")
    tflops_int8: Rate | None = key(None, "Dense INT8 peak, if it has one.")
    tflops_fp4: Rate | None = key(None, "Dense FP4 peak, if it has one.")
    link_gb_s: Rate = key(32.0, "One way, between GPUs of a node.")
    network_gb_s: Rate = key(50.0, "One way, from a node to the others.")
    host_link_gb_s: Rate = key(25.0, "What a copy from host memory to one GPU reaches.")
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
    return dict(markup.read_packaged(PRESETS / "hardware.yaml"))


def load_hardware(name: str) -> Hardware:
    if (path := Path(name)).is_absolute():
        return validated(Hardware, {"name": path.stem} | markup.read_mapping(path), name)
    if (preset := name.lower().removesuffix("_sxm")) in hardware_presets():
        return Hardware(name=preset, **hardware_presets()[preset])
    raise InputError(f"hardware: no preset or file is called {brief(name)}. {suggest(name, hardware_presets())}")
