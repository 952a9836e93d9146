import openai
import pytest

from tests.gateway.rig import Gateway, new_text, user
from tests.support.engines import Fleet
from tests.support.processes import run_kvatlas, wait_until


def test_a_share_of_conversations_gets_new_weights_and_a_caller_can_ask_for_them(processes):
    with Fleet(processes, 0) as fleet:
        for version in ("v1", "v 2"):
            fleet.add_engine(agent_flags=["--model-version", version])

        def serve(*flags):
            flags += ("--model", "sim", "--server", fleet.server.address)
            return run_kvatlas("version", "serve", *flags)

        def version(messages, **fields):
            return gateway.chat(messages, **fields)[0]["x-kvatlas-version"]

        with Gateway(fleet, exact_cache=True) as gateway:
            assert "add up to 2" in serve("v1", "v 2", "--share=v1=1", "--share=v 2=1").stderr
            assert serve("v1", "v 2", "--share", "v 2=25%").returncode == 0
            talks = [user(f"Question {number}") for number in range(60)]
            first = [version(talk) for talk in talks]
            assert 5 < first.count("v%202") < 28
            reply = [{"role": "assistant", "content": "Yes"}]
            assert [version(talk + reply + user("And?")) for talk in talks] == first

            serve("v1")
            text = new_text()
            wait_until(lambda: gateway.layer(text) == "exact")
            pinned = {"temperature": 0, "headers": {"X-Kvatlas-Version": "v%202"}}
            assert [version(text, **pinned), version(text, temperature=0)] == ["v%202", "v1"]
            with pytest.raises(openai.NotFoundError, match="runs the version `v3`"):
                version(text, headers={"X-Kvatlas-Version": "v3"})
