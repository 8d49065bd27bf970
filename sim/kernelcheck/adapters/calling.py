"""What every adapter is given, and how it calls a function whose arguments change between releases."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

Tensor = Any


class AdapterError(Exception):
    """The kernel cannot be called. The message is for the user."""


class Inputs(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    cu_seqlens_q: Tensor
    seq_lens: Tensor
    block_table: Tensor
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor = None
    k_scale: float = 1.0
    v_scale: float = 1.0

    @property
    def is_quantised(self) -> bool:
        return (self.k_scale, self.v_scale) != (1, 1)

    @property
    def is_latent(self) -> bool:
        """As in MLA, the values are the start of the keys."""
        return bool(self.k_cache.shape[1] == 1 and self.v_cache.shape[3] < self.k_cache.shape[3])


def parameters_of(function: Callable[..., Any]) -> list[str]:
    """Its named parameters. Compiled code may have none."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]


class Callee(NamedTuple):
    function: Callable[..., Any]
    options: Mapping[str, Any]  # the user's `--arg`. They override the adapter's own.

    def takes(self, name: str) -> bool:
        return name in parameters_of(self.function)

    def __call__(self, arguments: Mapping[str, Any], if_taken: Collection[str] = ()) -> Any:
        """Releases that lack an argument named in `if_taken` are called without it."""
        given = {name: value for name, value in arguments.items() if name not in if_taken or self.takes(name)}
        given |= self.options
        signature = inspect.signature(self.function)
        try:
            signature.bind(**given)
        except TypeError as error:
            unknown = [name for name in given if not self.takes(name)]
            raise AdapterError(
                f"the signature of {self.function.__name__} is not one that this preset knows: {error}. "
                + (f"It has no {', '.join(unknown)}. " if unknown else "")
                + f"It takes {', '.join(signature.parameters)}. Give a new argument with --arg NAME=VALUE, or "
                "write a wrapper and name it as FILE.py:FUNC."
            ) from None
        return self.function(**given)
