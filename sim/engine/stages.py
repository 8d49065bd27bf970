"""The worker's stages, and what the engine asks of whatever executes them."""

from typing import TYPE_CHECKING, Protocol

from sim.engine.request import Batch, Chunk, Request

if TYPE_CHECKING:
    import networkx as nx


class Executor(Protocol):
    def allocate(self, blocks: int) -> None:
        """Make the profile-size caches."""

    def resize(self, blocks: int) -> None:
        """Give the base and draft caches their real size."""

    def vision(self, batch: Batch) -> None: ...

    def base(self, batch: Batch) -> None:
        """Without speculation there is no verify stage, and this one samples too."""

    def verify(self, batch: Batch) -> None: ...

    def draft(self, batch: Batch) -> None: ...

    def accepted(self, chunk: Chunk) -> int:
        """Drafts of a decode chunk that the last step accepted."""

    def drafted(self, request: Request) -> int:
        """Drafts that the last step proposed."""

    def finish(self, request: Request) -> None: ...


def stage_graph(vision: bool, speculation: bool) -> "nx.DiGraph[str]":
    """Stages, with an edge for each thing that one passes to another."""
    import networkx as nx

    graph: nx.DiGraph[str] = nx.DiGraph()
    graph.add_node("base")
    if vision:
        graph.add_edge("vision", "base", carries="image features")
    if speculation:
        graph.add_edge("base", "verify", carries="logits")
        graph.add_edge("base", "draft", carries="hidden states")
        graph.add_edge("verify", "draft", carries="emitted tokens")
    return graph


def stage_order(vision: bool, speculation: bool) -> list[str]:
    """One device runs them all, so a step takes them in topological order."""
    if not vision and not speculation:  # one stage needs no sorting, and networkx is slow to import
        return ["base"]
    import networkx as nx

    return list(nx.topological_sort(stage_graph(vision, speculation)))
