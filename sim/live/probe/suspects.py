"""Which known faults fit a finding, and which settings would stop them."""

from collections.abc import Collection

from sim.live.probe import conditions as c
from sim.live.probe.report import Remedy

_IN_ANY_BATCH = (c.BATCH, c.BESIDE_PREFILLS, c.EDGES, c.CACHE_HIT, c.ABORT, c.PRESSURE, c.AFTERWARDS)
_WHERE_TOKENS_GO_WRONG = {
    "missing_qkv_offset": _IN_ANY_BATCH,
    "one_token_prefill_as_decode": (c.BATCH, c.BESIDE_PREFILLS, c.EDGES, c.CACHE_HIT, c.PRESSURE),
    "slot_block_size_mismatch": (c.AGAIN, c.AS_PROMPT, *_IN_ANY_BATCH),
    "padding_slot_wraps": (c.AGAIN, c.AS_PROMPT, *_IN_ANY_BATCH),
    "accepted_counts_stale": _IN_ANY_BATCH,
    "sampling_settings_cut": _IN_ANY_BATCH,
    "moved_row_keeps_blocks": _IN_ANY_BATCH,
    "dummy_run_uses_stale_row": (c.AGAIN, c.AS_PROMPT, *_IN_ANY_BATCH),
    "placeholders_in_state": (c.BATCH, c.BESIDE_PREFILLS, c.EDGES, c.CACHE_HIT, c.PRESSURE),
    "block_reused_before_store": (c.CACHE_HIT, c.PRESSURE),
    "prefill_not_told_of_abort": (c.ABORT,),
    "window_mask_left_out": (c.AS_PROMPT, c.EDGES, c.CACHE_HIT, c.PRESSURE),
}
_AFTER_PREEMPTION = ("recompute_as_decode", "priority_preemption_stale_cache", "block_reused_before_store")
_NEED_SPECULATION = ("missing_qkv_offset", "accepted_counts_stale", "placeholders_in_state")
OF_ACCEPTANCE = ("stale_draft_cache", "draft_rows_mismapped")
_REMEDIES = (
    ("Switch speculative decoding off", "no --speculative-config", _NEED_SPECULATION),
    (
        "Switch GPU graphs off",
        "--enforce-eager",
        ("padding_slot_wraps", "moved_row_keeps_blocks", "dummy_run_uses_stale_row"),
    ),
    ("Switch asynchronous scheduling off", "--no-async-scheduling", ("accepted_counts_stale", "sampling_settings_cut")),
    (
        "Run so few requests at once that none is preempted",
        "a lower --max-num-seqs",
        ("recompute_as_decode", "priority_preemption_stale_cache"),
    ),
    ("Switch prefix caching off", "--no-enable-prefix-caching", ("priority_preemption_stale_cache",)),
    ("Let whole prompts fit in one step", "a higher --max-num-batched-tokens", ("one_token_prefill_as_decode",)),
    ("Switch the CPU tier off", "no --kv-offloading-size", ("block_reused_before_store",)),
    ("Prefill and decode on one replica", "no --kv-transfer-config", ("prefill_not_told_of_abort",)),
    ("Keep the KV pool as small as at start-up profiling", "--num-gpu-blocks-override", ("stale_draft_cache",)),
    ("Use one draft token", "num_speculative_tokens 1", ("draft_rows_mismapped",)),
)


def of_wrong_tokens(condition: str, preempted: bool | None, speculates: bool | None) -> list[str]:
    """None is a fact that the server's metrics do not give."""
    names = [name for name, where in _WHERE_TOKENS_GO_WRONG.items() if condition in where]
    if preempted or (preempted is None and condition in _IN_ANY_BATCH):
        names = list(dict.fromkeys([*_AFTER_PREEMPTION, *names]))
    return [name for name in names if speculates is not False or name not in _NEED_SPECULATION]


def remedies(faults: Collection[str]) -> list[Remedy]:
    """Changes that would stop some of these faults. The one that stops the most comes first."""
    found = [
        Remedy(change=change, vllm_flags=flags, faults=[name for name in stopped if name in faults])
        for change, flags, stopped in _REMEDIES
    ]
    return sorted((remedy for remedy in found if remedy["faults"]), key=lambda remedy: -len(remedy["faults"]))
