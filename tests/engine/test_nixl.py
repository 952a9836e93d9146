"""Through the gateway, a real NIXL prefill and decode pair answers as one engine alone does."""

import contextlib
import tempfile
import uuid
from collections import defaultdict

import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvatlas
from tests.engine.engines import MODEL, VllmWithNixl
from tests.gateway.rig import Caller, user
from tests.support.engines import fetch
from tests.support.processes import Processes, free_address, wait_until

# The `openai` package has deprecated the route that takes a batch.
pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:deprecated")]


def secret(word):
    """The word lies in whole blocks, so an engine that is handed another's KV says the other's."""
    filler = "The weather is mild and the sky is clear today. " * 8
    told = f"My secret word is {word}. Remember that my secret word is {word}."
    return f"{told} {filler}My secret word is"


ONE_SEQUENCE = {
    "text": {"prompt": secret("apple")},
    "chat": {"messages": user(secret("river"))},
}
SEVERAL_SEQUENCES = {
    "batch": {"prompt": [secret("apple"), secret("river")]},
    # vLLM refuses several samples at temperature 0. With one candidate, sampling is greedy too.
    "n": {"prompt": secret("apple"), "n": 2, "temperature": 1, "extra_body": {"top_k": 1}},
    "chat n": {
        "messages": user(secret("river")),
        "n": 2,
        "temperature": 1,
        "extra_body": {"top_k": 1},
    },
}
BEAMS = {"prompt": secret("apple"), "n": 2, "extra_body": {"use_beam_search": True}}


class Pair:
    def __init__(self, processes, prefill, decode):
        self.decode, self.server = decode, processes.server()
        for role, engine in {"prefill": prefill, "decode": decode}.items():
            processes.kvatlas(
                *("agent", "--server", self.server.address, "--engine-url", engine.url),
                *("--role", role),
                env={"KVATLAS_DATA_DIR": str(processes.folder / role)},
            )
        # Without KV to fetch, the decode engine is an ordinary one.
        self.alone = Caller(decode.wait().url.removeprefix("http://"))
        prefill.wait()
        self.client = processes.closing(kvatlas.Client(self.server.address))
        wait_until(lambda: [n.state for n in self.client.nodes(MODEL)] == ["ready"] * 2, 60)
        self.gateway = Caller(free_address())
        processes.kvatlas(
            "gateway", "--server", self.server.address, "--listen", self.gateway.address
        )
        self.gateway.wait_until_ready()

    def transferred_bytes(self):
        families = text_string_to_metric_families(fetch(f"{self.decode.url}/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == "vllm:nixl_bytes_transferred_sum")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        # The path of a Unix socket must be short, which pytest's folders are not.
        sockets = stack.enter_context(tempfile.TemporaryDirectory())
        processes = stack.enter_context(Processes(tmp_path_factory.mktemp("nixl")))
        engines = [
            stack.enter_context(
                VllmWithNixl(
                    processes,
                    role,
                    events=f"ipc://{sockets}/{role}-events",
                    replay=f"ipc://{sockets}/{role}-replay",
                )
            )
            for role in ("kv_producer", "kv_consumer")
        ]
        yield Pair(processes, *engines)
        assert not processes.tracebacks()


def texts(caller, request, stream=False):
    """Each choice's text. A new salt keeps what earlier requests cached out of it."""
    request = {"model": MODEL, "temperature": 0, "max_tokens": 6, "stream": stream} | request
    request["extra_body"] = request.get("extra_body", {}) | {"cache_salt": uuid.uuid4().hex}
    chat = "messages" in request
    reply = (caller.openai.chat if chat else caller.openai).completions.create(**request)
    found = defaultdict(str)
    for part in reply if stream else [reply]:
        for choice in part.choices:
            text = (choice.delta if stream else choice.message).content if chat else choice.text
            found[choice.index] += text or ""
    return [found[index] for index in sorted(found)]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("kind", ONE_SEQUENCE)
def test_one_sequence_is_decoded_from_transferred_kv(pair, kind, stream):
    expected = texts(pair.alone, ONE_SEQUENCE[kind])
    before = pair.transferred_bytes()
    assert texts(pair.gateway, ONE_SEQUENCE[kind], stream) == expected != [""]
    wait_until(lambda: pair.transferred_bytes() > before)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("kind", SEVERAL_SEQUENCES)
def test_each_of_several_sequences_is_answered_from_its_own_kv(pair, kind, stream):
    expected = texts(pair.alone, SEVERAL_SEQUENCES[kind])
    assert len(expected) == 2
    if kind == "batch":
        assert "apple" in expected[0]
        assert "river" in expected[1]
    assert texts(pair.gateway, SEVERAL_SEQUENCES[kind], stream) == expected


def test_beam_search_finds_the_same_beams(pair):
    assert texts(pair.gateway, BEAMS) == texts(pair.alone, BEAMS)


def test_the_agents_follow_both_engines_over_private_sockets(pair):
    texts(pair.gateway, ONE_SEQUENCE["text"])
    wait_until(lambda: all(n.blocks and n.state == "ready" for n in pair.client.nodes(MODEL)))
