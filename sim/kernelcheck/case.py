"""A batch that a kernel is tried on. Its id names its pattern and sizes, and fixes its data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

_PLAIN_GROUP = 16  # query heads for one KV head
_WIDER_BY = 19  # no multiple of a tile
_LEAST_SHRUNK_WINDOW = 3  # a shorter one is a special case in some kernels


class Seq(NamedTuple):
    cached: int
    rows: int
    prefill: bool
    slot: int = 0
    table: tuple[int, ...] = ()


@dataclass(frozen=True)
class Case:
    name: str
    head_dim: int
    block_size: int
    seqs: tuple[Seq, ...]  # in packed order
    blocks: int
    q_heads: int = 4
    kv_heads: int = 2
    spread: float = 1.5  # the standard deviation of scores
    offset: float = 0.0  # added to every score
    scale: float = 1.0  # times 1 / sqrt(head_dim)
    needles: bool = False  # each head looks hard at one key on a boundary
    faint: bool = False  # only weak keys have values, so an error in the scale is magnified
    nan_poison: bool = False
    spare_columns: int = 0

    # The rest is outside the plain contract.
    window: int | None = None
    frees_blocks: bool = False  # blocks that no row can see hold poison
    softcap: float | None = None
    sinks: float | None = None  # the mean of their logits
    k_scale: float = 1.0
    v_scale: float = 1.0
    value_dim: int | None = None
    strided: Literal["", "gaps", "permuted"] = ""
    big_pool: bool = False
    empty_seqs: int = 0
    padded_rows: int = 0

    @property
    def is_quantised(self) -> bool:
        return (self.k_scale, self.v_scale) != (1, 1)

    @property
    def is_latent(self) -> bool:
        """As in MLA's cache, the values are the start of the keys."""
        return self.value_dim is not None and self.kv_heads == 1

    @property
    def needs(self) -> frozenset[str]:
        """The features and keywords that it uses."""
        uses = {
            "window": self.window,
            "softcap": self.softcap,
            "sinks": self.sinks is not None,
            "k_scale": self.k_scale != 1,
            "v_scale": self.v_scale != 1,
            "mla": self.value_dim,
            "strided": self.strided,
            "big-pool": self.big_pool,
            "padding": self.empty_seqs or self.padded_rows,
            "wide-groups": self.q_heads > _PLAIN_GROUP * self.kv_heads,
        }
        return frozenset(name for name, is_used in uses.items() if is_used)

    @property
    def longest(self) -> int:
        """Of its contexts."""
        return max(seq.cached + seq.rows for seq in self.seqs)

    def blocks_behind_window(self) -> list[int]:
        window = self.window or 0
        return [block for seq in self.seqs for block in seq.table[: max(0, seq.cached + 1 - window) // self.block_size]]

    def last_rows(self) -> "Case":
        """Only the last row of each sequence, for a kernel that only decodes."""
        decodes = (seq._replace(cached=seq.cached + seq.rows - 1, rows=1, prefill=False) for seq in self.seqs)
        return replace(self, seqs=tuple(decodes))

    def plain(self) -> "Case":
        """Without the keywords and the harder layouts. Its heads keep their sizes."""
        without_keywords = replace(
            self, window=None, frees_blocks=False, softcap=None, sinks=None, k_scale=1, v_scale=1
        )
        return replace(without_keywords, strided="", big_pool=False, empty_seqs=0, padded_rows=0)

    @property
    def id(self) -> str:
        return f"{self.name}-d{self.head_dim}-b{self.block_size}"

    @property
    def is_scheduled(self) -> bool:
        """A scheduler built it."""
        return self.name.startswith(("vllm", "fastdeploy"))

    @property
    def size(self) -> int:
        """A rough measure of the work, by which the smallest cases run first."""
        return sum(seq.rows * (seq.cached + seq.rows) + 200 for seq in self.seqs) * self.q_heads + self.blocks


def smaller(case: Case) -> Iterator[Case]:
    """Cases one step simpler than this one. Head size and block size stay, as the device may need them."""
    for simplify in (
        _without_a_feature,
        _with_fewer_seqs,
        _with_fewer_heads,
        _with_a_shorter_window,
        _with_a_shorter_seq,
        _with_a_plainer_pool,
    ):
        yield from (simpler for simpler in simplify(case) if simpler != case)


def wider(case: Case) -> Iterator[Case]:
    """A case of one sequence, with more keys or more rows, and a longer window.

    Shrinking stops at the edge of a tile, where one key is wrong. These show whether it is always one.
    """
    if len(case.seqs) > 1 or case.big_pool:
        return
    (seq,) = case.seqs
    shapes = [(seq.cached + _WIDER_BY, seq.rows)]
    if seq.rows > 1:  # the kernel may only decode
        shapes += [(seq.cached, seq.rows + _WIDER_BY), (seq.cached - _WIDER_BY, seq.rows + _WIDER_BY)]
    if case.window:
        case = replace(case, window=case.window + _WIDER_BY)
    for cached, rows in shapes:
        if cached > 0 or cached == seq.cached:
            more = max(0, -(-(cached + rows) // case.block_size) - len(seq.table))
            table = (*seq.table, *range(case.blocks, case.blocks + more))
            yield replace(case, seqs=(seq._replace(cached=cached, rows=rows, table=table),), blocks=case.blocks + more)


def _without_a_feature(case: Case) -> Iterator[Case]:
    yield replace(case, softcap=None)
    yield replace(case, sinks=None)
    yield replace(case, k_scale=1, v_scale=1)
    if not case.is_latent:  # a latent cache has one scale
        yield replace(case, k_scale=1)
        yield replace(case, v_scale=1)
    yield replace(case, window=None, frees_blocks=False)
    yield replace(case, frees_blocks=False)
    yield replace(case, strided="")
    yield replace(case, big_pool=False)
    yield replace(case, empty_seqs=0)
    yield replace(case, padded_rows=0)


def _with_fewer_seqs(case: Case) -> Iterator[Case]:
    """Drops each half, then each quarter, and so on."""
    seqs = case.seqs
    size = len(seqs)
    while size > 1:
        size = (size + 1) // 2
        yield from (replace(case, seqs=seqs[:n] + seqs[n + size :]) for n in range(0, len(seqs), size))


def _with_fewer_heads(case: Case) -> Iterator[Case]:
    halved_groups = max(1, case.q_heads // case.kv_heads // 2) * case.kv_heads
    if halved_groups < case.q_heads:
        yield replace(case, q_heads=halved_groups)
    for q_heads, kv_heads in ((1, 1), (2, 1), (2, 2), (4, 2)):
        if q_heads < case.q_heads and not case.value_dim:
            yield replace(case, q_heads=q_heads, kv_heads=kv_heads)


def _with_a_shorter_window(case: Case) -> Iterator[Case]:
    if case.window and case.window // 2 >= _LEAST_SHRUNK_WINDOW:
        yield replace(case, window=case.window // 2)


def _with_a_shorter_seq(case: Case) -> Iterator[Case]:
    seqs = case.seqs
    for n, seq in enumerate(seqs[:8]):
        least = 0 if seq.prefill else 1
        options = [seq._replace(rows=rows) for rows in (1, 2, seq.rows // 2, seq.rows - 1) if 0 < rows < seq.rows]
        for cached in (least, seq.cached // 2, seq.cached - case.block_size, seq.cached - 1):
            if least <= cached < seq.cached:
                options.append(seq._replace(cached=cached))
        others = {block for other in seqs if other is not seq for block in other.table}
        for option in options:
            own = option._replace(table=option.table[: -(-(option.cached + option.rows) // case.block_size)])
            if others.isdisjoint(own.table[own.cached // case.block_size :]):  # shared blocks are never written
                yield replace(case, seqs=(*seqs[:n], own, *seqs[n + 1 :]))


def _with_a_plainer_pool(case: Case) -> Iterator[Case]:
    seqs = case.seqs
    ids = {block: n for n, block in enumerate(sorted({block for seq in seqs for block in seq.table}))}
    slots = {slot: n for n, slot in enumerate(sorted(seq.slot for seq in seqs))}
    compact = tuple(seq._replace(slot=slots[seq.slot], table=tuple(ids[block] for block in seq.table)) for seq in seqs)
    if len(ids) < case.blocks:
        yield replace(case, seqs=compact, blocks=len(ids) + 1, spare_columns=0)
    yield replace(case, nan_poison=False)
