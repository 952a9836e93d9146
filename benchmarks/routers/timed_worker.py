"""A vLLM worker that takes the time of a GPU's step, but computes nothing. vLLM's Python runs it.

All else is vLLM's own: the API server, tokenizer, scheduler, prefix cache, metrics and KV events.
"""

import json
import os
import time

from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker

HARDWARE = json.loads(os.environ["TIMED_HARDWARE"])  # the fields of the simulator's `Hardware`
TOKEN = 260  # " the"


class TimedWorker(CPUWorker):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._prompt_tokens = {}  # by request

    def execute_model(self, step):
        for request in step.finished_req_ids:
            self._prompt_tokens.pop(request, None)
        progress = dict(self._progress(step))
        counts = step.num_scheduled_tokens
        if counts:
            each = (_seconds(progress[request][0], count) for request, count in counts.items())
            time.sleep(HARDWARE["step_s"] + sum(each))
        # A request gets a token once all that precedes that token has been computed.
        sampled = [
            [TOKEN] * (progress[request][0] + count >= progress[request][1])
            for request, count in counts.items()
        ]
        positions = {request: position for position, request in enumerate(counts)}
        return ModelRunnerOutput(list(counts), positions, sampled)

    def _progress(self, step):
        """For each request, the tokens that it has computed, and all the tokens that it has."""
        for new in step.scheduled_new_reqs:
            self._prompt_tokens.setdefault(new.req_id, len(new.prompt_token_ids))
            tokens = getattr(new, "prefill_token_ids", None) or new.prompt_token_ids
            yield new.req_id, (new.num_computed_tokens, len(tokens))
        old = step.scheduled_cached_reqs
        for request, computed, generated in zip(
            old.req_ids, old.num_computed_tokens, old.num_output_tokens, strict=True
        ):
            yield request, (computed, self._prompt_tokens[request] + generated)


def _seconds(computed, count):
    reading_s = computed * HARDWARE["context_s_per_token"]
    if count == 1:
        return reading_s
    work = count * (1 + (computed + count / 2) / HARDWARE["doubling_tokens"])
    return reading_s + work / HARDWARE["prefill_tokens_per_s"]
