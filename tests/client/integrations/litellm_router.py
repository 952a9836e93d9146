"""Run by LiteLLM's Python: requests through its SDK's Router. It prints each one's outcome.

litellm_router.py REQUESTS_JSON ENGINE_URL...
"""

import asyncio
import json
import sys

import litellm

from kvatlas.integrations.litellm import callback


async def main(requests, *urls):
    litellm.callbacks = [callback]
    deployments = [{"model": "hosted_vllm/sim", "api_base": f"{url}/v1"} for url in urls]
    models = [{"model_name": "chat", "litellm_params": each} for each in deployments]
    router, outcomes = litellm.Router(model_list=models, num_retries=0), []
    for request in json.loads(requests):
        method = getattr(router, request.pop("method", "acompletion"))
        try:
            reply = await method(model="chat", **request)
            if request.get("stream"):
                _ = [chunk async for chunk in reply]
            outcomes.append("served")
        except litellm.BadRequestError:
            outcomes.append("refused")
    print(json.dumps(outcomes), flush=True)
    await asyncio.Future()  # an exit would end the bookings that were left open


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
