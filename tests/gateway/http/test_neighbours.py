"""What one caller sends does not hold up another, and is not multiplied on the engines."""

import asyncio
import contextlib
import gzip
import http.client
import json
import sys
import traceback
import zlib
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from aiohttp import web
from backports import zstd

from tests.gateway.rig import Gateway, bookings, new_text, seen_by, user
from tests.support.engines import fetch
from tests.support.processes import wait_until
from tests.support.tokenizer_files import write_tokenizer

CHAT = "/v1/chat/completions"
RED, BLUE = "r" * 20, "b" * 20
COMPRESSORS = {"gzip": gzip.compress, "zstd": zstd.compress, "deflate": zlib.compress}
LOOKING_AHEAD = """
{%- for message in messages -%}
{%- for later in messages[loop.index:] if later.role == 'tool' %}!{% endfor -%}
<|im_start|>{{ message.content }}<|im_end|>
{%- endfor -%}
"""


@pytest.fixture
def keys(tmp_path):
    (path := tmp_path / "keys").write_text(f"red {RED}\nblue {BLUE}\n")
    return path


@contextlib.contextmanager
def before_each_post(fleet, hook):
    for engine in fleet.engines:
        engine.before = hook
    try:
        yield
    finally:
        for engine in fleet.engines:
            engine.before = None


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_an_ordinary_compressed_body_is_served(gateway, encoding):
    content = COMPRESSORS[encoding](json.dumps({"model": "sim", "messages": user("hi")}).encode())
    assert fetch(gateway.url + CHAT, content, {"Content-Encoding": encoding})[0] == 200
    assert fetch(gateway.url + CHAT, content, {"Content-Encoding": "br"})[0] == 415


@pytest.mark.parametrize(("key", "status"), [("unknown", 401), (RED, 413)])
def test_a_body_is_never_inflated_past_the_limit(fleet, keys, key, status, monkeypatch):
    inflated, decompressor = [], zstd.ZstdDecompressor

    class Counting:
        def __init__(self, *arguments, **options):
            self._own = decompressor(*arguments, **options)

        def __getattr__(self, name):
            return getattr(self._own, name)

        def decompress(self, *arguments, **options):
            inflated.append(len(content := self._own.decompress(*arguments, **options)))
            return content

    bomb = zstd.compress(bytes(64 << 20)) * 32
    for module in ("aiohttp.compression_utils", "backports.zstd._zstdfile"):
        monkeypatch.setattr(f"{module}.ZstdDecompressor", Counting)
    with (
        Gateway(fleet, api_keys_file=keys, max_body_mib=1) as gateway,
        contextlib.closing(http.client.HTTPConnection(gateway.address, timeout=60)) as connection,
    ):
        connection.request("POST", CHAT, bomb, {"Content-Encoding": "zstd", "x-api-key": key})
        refusal = connection.getresponse()
        assert (refusal.status, bool(refusal.read())) == (status, True)
        connection.request("GET", "/healthz")  # which is answered once the body has been drained
        assert connection.getresponse().status == 200
    assert sum(inflated) < (2 << 20 if status == 413 else 1)


def test_endless_rendering_delays_no_other_tenant_and_stops_when_its_caller_leaves(
    fleet, keys, tmp_path, monkeypatch
):
    for limit in ("_SLOW_S", "_PATIENCE_S"):  # so that only the hang-up can stop it
        monkeypatch.setattr(f"kvatlas_routing.tokenize.reader.{limit}", 600, raising=False)
    folder = write_tokenizer(tmp_path / "tokenizer", LOOKING_AHEAD)
    content = json.dumps({"model": "sim", "messages": user("a") * 20_000})
    with Gateway(fleet, api_keys_file=keys, tokenizers=[str(folder)]) as gateway:
        with contextlib.ExitStack() as callers:
            for _ in range(3):
                connection = http.client.HTTPConnection(gateway.address)
                callers.callback(connection.close)
                connection.request("POST", CHAT, content, {"x-api-key": RED})
            wait_until(is_rendering)
            blue = gateway.openai.with_options(api_key=BLUE, timeout=20)
            for _ in range(5):
                assert blue.chat.completions.create(model="sim", messages=user(new_text())).choices
            wait_until(is_rendering)
        wait_until(lambda: gateway.metric("in_flight") == 0 and not is_rendering())


def is_rendering():
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return any(frame.f_code.co_filename == "<template>" for stack in stacks for frame, _ in stack)


def test_a_prompt_that_takes_too_long_to_render_is_served_without_asking_an_engine(fleet, tmp_path):
    folder, text = write_tokenizer(tmp_path, LOOKING_AHEAD), new_text(1)
    with Gateway(fleet, tokenizers=[str(folder)]) as gateway:
        body = {"model": "sim", "messages": user(text) + user("a") * 7_000, "max_tokens": 1}
        assert fetch(gateway.url + CHAT, body)[0] == 200
        assert gateway.metric("tokenize_failures_total") == 1
    paths = [s.path for e in fleet.engines for s in e.requests if text in json.dumps(s.body)]
    assert paths == [CHAT]


def test_a_prompt_that_an_engine_tokenizes_slowly_costs_no_other_its_warm_node(fleet):
    async def slow_to_tokenize(seen, _):
        if seen.path == "/tokenize" and slow in json.dumps(seen.body):
            asked.append(seen)
            await asyncio.sleep(4)

    slow, asked, texts = new_text(1), [], [new_text() for _ in range(12)]
    with Gateway(fleet) as gateway, before_each_post(fleet, slow_to_tokenize):
        warm = [gateway.chat(text)[0]["x-kvatlas-node"] for text in texts]
        fleet.settle()
        with ThreadPoolExecutor(1) as threads:
            slowly = threads.submit(gateway.chat, slow)
            wait_until(lambda: asked)
            during = [gateway.chat(text)[0]["x-kvatlas-node"] for text in texts]
            assert slowly.result()[1].choices
        assert [gateway.chat(text)[0]["x-kvatlas-node"] for text in texts] == during == warm
        assert (len(asked), gateway.metric("tokenize_failures_total")) == (1, 1)


async def outlast(seen, _):
    if seen.path == CHAT:
        await asyncio.sleep(60)


async def drop_the_connection(seen, request):
    if seen.path == CHAT:
        request.transport.abort()


async def fail_after_a_while(seen, _):
    if seen.path == CHAT:
        await asyncio.sleep(1.2)
        raise web.HTTPInternalServerError


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("hook", "status"), [(outlast, 504), (drop_the_connection, 502), (fail_after_a_while, 500)]
)
def test_a_request_that_may_have_started_runs_only_once(fleet, hook, status, stream):
    text, timeout_s = new_text(), 0.5 if hook is outlast else 60
    with (
        Gateway(fleet, engine_timeout_s=timeout_s) as gateway,
        before_each_post(fleet, hook),
        pytest.raises(openai.APIStatusError) as raised,
    ):
        gateway.chat(text, stream=stream)
    assert (raised.value.status_code, len(seen_by(fleet, text))) == (status, 1)
    wait_until(lambda: bookings(fleet) == 0)
