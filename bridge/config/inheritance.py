"""`like = "other"`: an agent that inherits another's settings."""

from collections.abc import Mapping
from typing import Any

from bridge.models.base.settings import NULL, value_at
from bridge.settings import WrongKey, suggestion

# Pairs of keys that exclude each other, and what else is dropped when an agent swaps them.
_ALTERNATIVES = {
    ("instructions", "instructions_file"): (),
    ("to", "agent"): ("ring_s", "caller_id", "confirm_key"),
}


def with_inherited(agents: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The agents' tables, each with what it inherits. Raises `WrongKey`."""
    return {name: _resolved(agents, [name]) for name in agents}


def _resolved(agents: Mapping[str, dict[str, Any]], chain: list[str]) -> dict[str, Any]:
    name = chain[-1]
    own = dict(agents[name])
    if (like := own.pop("like", None)) is None:
        return own
    if not isinstance(like, str) or like not in agents:
        raise WrongKey(f"{name}.like", f"names no agent; {suggestion(str(like), agents)}")
    if like in chain:
        raise WrongKey(f"{name}.like", f"goes round in a circle: {' > '.join([*chain, like])}")
    inherited = _resolved(agents, [*chain, like])
    inherited.pop("numbers", None)
    review = _table(inherited, "review")
    if _table(own, "review").get("url", review.get("url")) != review.get("url"):
        of_server = ("api_key", "allow_plaintext")  # a key must not reach another server
        inherited["review"] = {key: x for key, x in review.items() if key not in of_server}
    return _overlaid(_without_hand_overs_to(name, inherited), own)


def _overlaid(inherited: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Tables are merged key by key, and anything else is replaced."""
    table = dict(inherited)
    for pair, dependents in _ALTERNATIVES.items():
        if any(key in own and key not in inherited for key in pair):
            table = {key: value for key, value in table.items() if key not in (*pair, *dependents)}
    for key, value in own.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            is_replaced = _changes_provider(key, table[key], value)
            table[key] = value if is_replaced else _overlaid(table[key], value)
        elif value == NULL and key in table:
            del table[key]
        else:
            table[key] = value
    return table


def _changes_provider(key: str, inherited: dict[str, Any], own: dict[str, Any]) -> bool:
    """No key of one provider's is any use to another, least of all its secret."""
    path = "provider" if key == "model" else "provider.type"  # as in Deepgram's options
    return value_at(own, path) not in (None, value_at(inherited, path))


def _without_hand_overs_to(name: str, inherited: dict[str, Any]) -> dict[str, Any]:
    """The agent that it is like may hand calls over to it, which it must not do itself."""
    removed: dict[str, Any] = {}
    for destination, table in _table(inherited, "transfers").items():
        if isinstance(table, dict) and table.get("agent") == name:
            removed.setdefault("transfers", {})[destination] = NULL
            for key, action in _table(_table(inherited, "keypad"), "actions").items():
                if action == f"transfer:{destination}":
                    removed.setdefault("keypad", {"actions": {}})["actions"][key] = NULL
            if _table(inherited, "recovery").get("transfer_to") == destination:
                removed["recovery"] = {"transfer_to": NULL}
    return _overlaid(inherited, removed)


def _table(parent: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """Empty if it is no table: that mistake is reported later."""
    value = parent.get(key)
    return value if isinstance(value, dict) else {}
