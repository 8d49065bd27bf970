"""Request logs and the exports of load generators."""

from sim.workload.traces.formats import read_trace
from sim.workload.traces.prompts import read_prompts
from sim.workload.traces.trace import Trace

__all__ = ["Trace", "read_prompts", "read_trace"]
