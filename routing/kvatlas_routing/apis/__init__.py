"""The routes that may pass to an engine. No other route ever does.

To add a route, describe it in a module here, list it below, and name it in the `routes` of each
engine's adapter that has it.
"""

from kvatlas_routing.apis import audio, completions, messages, pooling, responses
from kvatlas_routing.apis.base import Api, Work

__all__ = ["APIS", "Api", "Work", "api_of"]

APIS: dict[str, Api] = {
    api.path: api
    for module in (completions, messages, responses, pooling, audio)
    for api in module.APIS
}

_NO_ROUTE = Api(path="", work=Work.COUNTS)


def api_of(path: str) -> Api:
    """Also of a path that is no route, or lies below one, so that its errors have a shape."""
    if path in APIS:
        return APIS[path]
    return next((api for api in APIS.values() if path.startswith(f"{api.path}/")), _NO_ROUTE)
