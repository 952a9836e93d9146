"""A copy of the node list that a server pushes, and the updates that keep it equal."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from kvatlas_proto.v1.router_pb2 import NodeListUpdate
from kvatlas_proto.v1.types_pb2 import NodeStatus

T = TypeVar("T")

# By model, and then by node id. A listing is never changed in place, and what has not changed is
# shared with the next one. So comparing by identity finds the changes, and threads need no lock.
Listing = Mapping[str, Mapping[str, T]]


def difference(before: Listing[NodeStatus], after: Listing[NodeStatus]) -> NodeListUpdate:
    update = NodeListUpdate()
    for model in before.keys() | after.keys():
        old, new = before.get(model, {}), after.get(model, {})
        if old is not new:
            update.changed.extend(node for name, node in new.items() if old.get(name) is not node)
            for name in old.keys() - new.keys():
                update.removed.add(model=model, node=name)
    return update


def updated(
    before: Listing[T], update: NodeListUpdate, read: Callable[[NodeStatus], T]
) -> Listing[T]:
    """`read` turns each changed node into what the listing holds."""
    models = {node.model for node in (*update.changed, *update.removed)}
    pools = {model: dict(before.get(model, {})) for model in models}
    for node in update.removed:
        pools[node.model].pop(node.node, None)
    for node in update.changed:
        pools[node.model][node.node] = read(detached(node))
    return {model: nodes for model, nodes in {**before, **pools}.items() if nodes}


def detached(node: NodeStatus) -> NodeStatus:
    """A copy, since a part of a message keeps the memory of the whole message."""
    copy = NodeStatus()
    copy.CopyFrom(node)
    return copy
