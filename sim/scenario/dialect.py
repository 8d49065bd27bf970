"""What is shared by the engines whose settings are not named as ours are."""

from sim.core.errors import InputError, brief
from sim.io.documents import Document


def count(settings: Document, name: str, default: int, source: str) -> int:
    """A whole number that another setting is worked out from."""
    value = settings.get(name)
    if value is None:
        return default
    if type(value) is not int or value < 1:
        raise InputError(f"{source}: {name} is {brief(value)}. Give a whole number above 0.")
    return value


def switch(settings: Document, name: str, source: str) -> bool:
    """Removes a flag that is on or off, and says which."""
    value = settings.pop(name, None)
    if value not in (None, True, False):
        raise InputError(f"{source}: {name} is {brief(value)}. Give true or false, or the flag alone.")
    return bool(value)


def spread_experts(settings: Document, expert_size: str, attention_ranks: int, source: str) -> None:
    """These engines count all of a server's cards in their tensor-parallel size, even with data-parallel attention.

    We have such ranks as engines that share the experts. `expert_size` stays, to be reported, if that is not exact.
    """
    cards = count(settings, "tensor_parallel_size", 1, source)
    expert_cards = count(settings, expert_size, 1, source)
    if cards % attention_ranks:
        raise InputError(
            f"{source}: {attention_ranks} attention ranks cannot share {cards} cards equally. "
            "Make the tensor-parallel size a multiple of their number."
        )
    if attention_ranks > 1:
        settings["tensor_parallel_size"] = cards // attention_ranks
        settings["data_parallel_size"] = attention_ranks
        settings["enable_expert_parallel"] = True
        settings[expert_size] = expert_cards
    elif expert_cards > 1 and count(settings, "data_parallel_size", 1, source) == 1:
        settings["enable_expert_parallel"] = True
    if expert_cards == (cards if settings.get("enable_expert_parallel") else 1):
        settings.pop(expert_size, None)
