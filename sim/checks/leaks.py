"""What a scheduler says that it holds, against what its running requests account for."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from sim.core.records import Usage
from sim.core.settings import SchedulerConfig
from sim.core.violations import Violation


class Holdings(NamedTuple):
    running: Collection[int]
    blocks: int  # in their tables; a shared block counts once for each


def leaks(config: SchedulerConfig, usage: Usage, holdings: Holdings) -> Iterator[Violation]:
    if (lost := usage.blocks - usage.side_blocks - usage.transfer_blocks - holdings.blocks) > 0:
        yield Violation(
            "blocks_conserved", None, f"{lost} of {config.num_blocks} blocks are neither free, cached nor held"
        )
    elif usage.blocks < 0:
        yield Violation("blocks_conserved", None, f"{-usage.blocks} blocks were freed twice")
    if (lost := usage.slots - usage.transfers - len(holdings.running)) > 0:
        yield Violation(
            "slots_conserved", None, f"{lost} of {config.max_num_seqs} batch slots are neither free nor held"
        )
    for request in usage.image_holders:
        if request not in holdings.running:
            yield Violation("encoder_references", request, "it is not running, and still refers to the encoder cache")
