"""The parts between replicas that can be replaced, each in its healthy form."""

from dataclasses import dataclass

from sim.cluster.split import Split


@dataclass(frozen=True)
class ClusterParts:
    split: type[Split] = Split
