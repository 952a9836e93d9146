"""For a placement policy of your own. docs/guides/policies.md is its manual."""

import pkgutil
import sys
from collections.abc import Callable

from kvatlas.transport.errors import SetupError
from kvatlas_core.fleet.node import Node
from kvatlas_core.placement.arrival import Arrival
from kvatlas_core.placement.offers import Choice
from kvatlas_core.placement.policy import DefaultPolicy, Policy

__all__ = ["Arrival", "Choice", "DefaultPolicy", "Node", "Policy", "load_policy"]


def load_policy(name: str) -> Callable[[], Policy]:
    """The class that `module:Class` names. The module may be in the working directory."""
    if "" not in sys.path:
        sys.path.append("")
    try:
        new_policy: Callable[[], Policy] = pkgutil.resolve_name(name)
        if not callable(getattr(new_policy(), "choose", None)):
            raise TypeError("it has no method `choose`")
    except Exception as error:  # it is the user's code
        raise SetupError(f"cannot load policy {name!r}: {type(error).__name__}: {error}") from None
    return new_policy
