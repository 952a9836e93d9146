"""The Router of LiteLLM's SDK with our callback, before simulated engines."""

import json
from pathlib import Path

import pytest

from tests.client.integrations.rig import PATH, python_of
from tests.gateway.rig import bookings, new_text, user
from tests.support.agent_sessions import attribution
from tests.support.engines import Fleet
from tests.support.processes import wait_until
from tests.support.status import status_of
from tests.support.text_requests import SCHEMA, texts

pytestmark = pytest.mark.timeout(600)


def test_each_request_is_placed_as_litellm_sends_it_and_is_reported(processes):
    python, schema = python_of("LITELLM_SDK_PYTHON"), SCHEMA | {"additionalProperties": False}
    tool = {"name": "now", "description": new_text(20), "strict": True, "parameters": schema}
    chat = {"messages": user(new_text()), "tools": [{"type": "function", "function": tool}]}
    message = {"method": "aanthropic_messages", "messages": user(new_text()), "max_tokens": 1}
    message |= {"system": [attribution(), *texts("Be brief.")]}
    audited = [
        chat,
        chat | {"stream": True, "stream_options": {"include_usage": True}},
        message | {"tools": [{"name": "now", "input_schema": schema}]},
        {"method": "atext_completion", "prompt": new_text()},
    ]
    unaudited = [chat | {"prompt_logprobs": 1}, chat | {"max_tokens": 10**6}]
    with Fleet(processes, 2, ranks=2) as fleet:
        env = {"PYTHONPATH": PATH, "KVATLAS_SERVER": fleet.server.address}
        script = processes.program(
            *(
                python,
                "-P",
                Path(__file__).with_name("litellm_router.py"),
                json.dumps(audited + unaudited),
            ),
            *(engine.url for engine in fleet.engines),
            env=env | {"LITELLM_LOCAL_MODEL_COST_MAP": "true"},
        )
        wait_until(lambda: '"served"' in script.log or script.popen.poll(), 300)
        assert json.dumps(["served"] * 5 + ["refused"]) in script.log
        wait_until(lambda: bookings(fleet) == 0)
        total = status_of(fleet.server).pools[0].traffic.total
        assert (total.placements, total.reported_placements, total.tokens.index_error) == (6, 4, 0)
        sent = [seen for engine in fleet.engines for seen in engine.completions]
        assert all("x-data-parallel-rank" in seen.headers for seen in sent)
        assert "billing" not in str([seen.body for seen in sent])
        asked = [s.body for e in fleet.engines for s in e.requests if s.path == "/tokenize"]
        assert {json.dumps(body.get("tools")) for body in asked} == {
            json.dumps(s.body.get("tools")) for s in sent
        }
