import pytest

from kvatlas.text import PromptReader, Tokenizer
from tests.support.text_requests import CASES, CHAT, MESSAGES, RESPONSES
from tests.support.tokenizer_files import TEMPLATE, write_tokenizer

PICTURE = {"type": "image_url", "image_url": {"url": "data:,cat"}}


def saying(content, **fields):
    return {"messages": [{"role": "user", "content": content}]} | fields


class Engine:
    """It has /tokenize, and whatever `replies` holds."""

    def __init__(self, tokenizer):
        self.tokenizer, self.asked, self.replies = tokenizer, [], {}

    async def ask(self, path, body):
        self.asked.append((path, body))
        if path in self.replies or path != "/tokenize":
            return self.replies.get(path, (404, None))
        route = CHAT if "messages" in body else "/v1/completions"
        return 200, {"tokens": list(self.tokenizer.encode(route, body))}

    @property
    def tokenized(self):
        return [body for path, body in self.asked if path == "/tokenize"]


@pytest.fixture
def tokenizer(tmp_path):
    return Tokenizer(write_tokenizer(tmp_path))


@pytest.fixture
def engine(tokenizer):
    return Engine(tokenizer)


async def test_each_new_shape_is_checked_and_then_a_sample(tokenizer, engine):
    reader = PromptReader(tokenizer, check_every=10)
    for number in range(25):
        await reader.read(CHAT, saying(f"text {number}", temperature=number), engine.ask)
    assert [body["messages"][0]["content"] for body in engine.tokenized] == [
        f"text {number}" for number in (0, 10, 20)
    ]
    chats = [body for name, (route, body) in CASES.items() if route == CHAT and name != "adapter"]
    for body in chats * 2:
        await reader.read(CHAT, body, engine.ask)
    await reader.read(CHAT, saying("text"), engine.ask, tenant="new")
    assert len(engine.tokenized) == 3 + len(chats) + 1


async def test_own_ids_are_exact_except_in_the_requests_that_check_them(tokenizer, engine):
    reader, exact = PromptReader(tokenizer, check_every=4, own_ids_exact=True), []
    for number in range(7):
        prompt = await reader.read(CHAT, saying(f"text {number}"), engine.ask)
        exact.append(prompt.exact)
        assert reader.confirm(prompt, len(prompt.tokens))
    assert exact == [False, True, True, True, False, True, True]
    sample = await reader.read(CHAT, saying("text"), engine.ask)
    assert not reader.confirm(sample, len(sample.tokens) + 1)
    assert not (await reader.read(CHAT, saying("text"), engine.ask)).exact


@pytest.mark.parametrize(("runs", "exact"), [(3, [False, True, True, False]), (4, [False] * 4)])
async def test_an_engines_own_ids_are_exact_only_while_it_runs_as_many(runs, exact):
    async def ask(path, body):
        return 200, {"tokens": [1, 2, 3]}

    reader, seen = PromptReader(check_every=3), []
    for _ in exact:
        seen.append(prompt := await reader.read(CHAT, saying("a"), ask, engine="sglang"))
        reader.confirm(prompt, runs)
    assert [prompt.exact for prompt in seen] == exact


async def test_a_shape_that_differs_goes_to_the_engine_and_no_other(tmp_path, engine, caplog):
    ours = Tokenizer(write_tokenizer(tmp_path / "ours", TEMPLATE.replace("<think>'", "<THINK>'")))
    reader, (_, thinking) = PromptReader(ours), CASES["reasoning"]
    for _ in range(3):
        for body in (thinking, saying("private words")):
            prompt = await reader.read(CHAT, body, engine.ask)
            assert prompt.tokens == engine.tokenizer.encode(CHAT, body)
    assert len(engine.tokenized) == 3 + 1
    (warning,) = caplog.messages
    assert "differ" in warning
    assert "reasoning" in warning
    assert "greets" not in warning


@pytest.mark.parametrize("found_by", ["usage", "sample"])
async def test_a_proven_shape_loses_its_trust(tmp_path, tokenizer, engine, caplog, found_by):
    reader = PromptReader(tokenizer, check_every=1 if found_by == "sample" else 100)
    await reader.read(CHAT, saying("a"), engine.ask)
    engine.tokenizer = Tokenizer(write_tokenizer(tmp_path / "new", "new " + TEMPLATE))
    stale = await reader.read(CHAT, saying("a"), engine.ask)
    right = engine.tokenizer.encode(CHAT, saying("a"))
    if found_by == "usage":
        assert not reader.confirm(stale, len(right))
    else:
        await reader._sampling
    fresh = await reader.read(CHAT, saying("a"), engine.ask)
    assert stale.tokens != fresh.tokens == right
    assert reader.confirm(fresh, len(right))
    assert not reader.confirm(fresh, None)
    assert len(caplog.messages) == 1


async def test_a_conversation_whose_tokens_cannot_be_told_is_kept_together(engine, caplog):
    reader, (_, body) = PromptReader(), CASES["responses"]
    longer = body | {"input": body["input"] * 2}
    unknown = body | {"input": [*body["input"], {"type": "web_search_call"}]}
    first = await reader.read(RESPONSES, body, engine.ask)
    assert first.affinity is None
    assert not reader.confirm(first, len(first.tokens) + 1)
    (affinity,) = {
        (await reader.read(RESPONSES, b, engine.ask)).affinity for b in (longer, unknown)
    }
    assert affinity
    assert len(caplog.messages) == 1


async def test_while_no_engine_answers_our_tokens_serve_but_prove_nothing(tokenizer, engine):
    reader = PromptReader(tokenizer)
    engine.replies["/tokenize"] = 503, None
    for _ in range(2):
        assert (await reader.read(CHAT, saying("a"), engine.ask)).complete
    assert len(engine.tokenized) == 2
    assert (await PromptReader().read(CHAT, saying("a"), engine.ask)).failed


async def test_a_render_route_gets_the_body_whole_and_tells_the_media(engine):
    features = {
        "mm_hashes": {"image": ["cat"], "audio": ["purr"]},
        "mm_placeholders": {"image": [{"offset": 2, "length": 1}], "audio": [{"offset": 0}]},
    }
    engine.replies[f"{MESSAGES}/render"] = 200, {"token_ids": [5, 6, 7], "features": features}
    prompt = await PromptReader().read(MESSAGES, body := saying([{"type": "image"}]), engine.ask)
    assert (list(prompt.tokens), prompt.media) == ([5, 6, 7], [(0, "purr"), (2, "cat")])
    assert prompt.complete
    assert engine.asked == [(f"{MESSAGES}/render", body | {"mm_payload": "none"})]


@pytest.mark.parametrize(("status", "tries"), [(403, 1), (404, 1), (400, 3)])
async def test_only_a_missing_render_route_is_left_alone(engine, status, tries):
    engine.replies[f"{CHAT}/render"], reader = (status, None), PromptReader()
    for _ in range(3):
        assert (await reader.read(CHAT, saying("a"), engine.ask)).complete
    assert len(engine.asked) == tries + 3


async def test_tokenize_gets_all_that_shapes_the_template(engine):
    given = {"reasoning_effort": "none", "chat_template_kwargs": {"a": 1}, "tool_choice": "none"}
    body = saying("hi", tools=[], add_generation_prompt=True, **given)
    for kind in ("vllm", "sglang"):
        await PromptReader().read(CHAT, body, engine.ask, engine=kind)
    vllm, sglang = engine.tokenized
    assert vllm["chat_template_kwargs"] == {
        "a": 1,
        "reasoning_effort": "none",
        "enable_thinking": False,
    }
    assert (vllm["tools"], vllm["add_generation_prompt"]) == ([], True)
    assert sglang == saying("hi", tools=[], **given)


async def test_without_media_ids_a_picture_keeps_its_requests_together(tokenizer, engine):
    reader, other = PromptReader(tokenizer), PICTURE | {"image_url": {"url": "data:,dog"}}
    first, second, third = [
        await reader.read(CHAT, saying([picture, {"type": "text", "text": text}]), engine.ask)
        for picture, text in [(PICTURE, "what?"), (PICTURE, "where?"), (other, "what?")]
    ]
    assert first.affinity == second.affinity != third.affinity
    assert not reader.confirm(first, len(first.tokens))
    assert "data:" not in str(engine.tokenized)


@pytest.mark.parametrize(
    ("route", "body", "tokens"),
    [
        ("/v1/completions", {"prompt": [1, 2]}, [1, 2]),
        ("/v1/completions", {"prompt": [[1, 2], [3]]}, [1, 2]),
        ("/generate", {"input_ids": [4]}, [4]),
        ("/inference/v1/generate", {"token_ids": [5]}, [5]),
        ("/v1/completions", {"prompt": "a", "truncate_prompt_tokens": 1}, []),
        ("/v1/completions", {"prompt": {}}, []),
        ("/v1/embeddings", {"input": "a"}, []),
        (RESPONSES, {"input": "a", "previous_response_id": "r"}, []),
        (CHAT, {"messages": [1]}, []),
    ],
    ids=str,
)
async def test_some_prompts_need_no_engine(tokenizer, engine, route, body, tokens):
    prompt = await PromptReader(tokenizer).read(route, body, engine.ask)
    assert (list(prompt.tokens), prompt.complete, engine.asked) == (tokens, bool(tokens), [])


async def test_a_batch_of_texts_is_known_by_its_first(engine):
    await PromptReader().read("/v1/completions", {"prompt": ["a", "b"]}, engine.ask)
    assert engine.tokenized == [{"prompt": "a", "add_special_tokens": True}]
