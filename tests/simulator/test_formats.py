"""The public formats other than Mooncake's, request bodies, and units of time."""

import json

import pytest

from kvatlas import SetupError
from kvatlas_sim.cache import pooled_hit_rate
from kvatlas_sim.readers import Reading, TimeUnit, read
from tests.support.processes import run_kvatlas
from tests.support.tokenizer_files import write_tokenizer


@pytest.fixture
def save(tmp_path):
    def save(content):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (path := tmp_path / "trace").write_text(text)
        return path

    return save


@pytest.fixture
def understood(save):
    def understood(content, **choices):
        reading = Reading(**choices)
        return read(save(content), reading), reading

    return understood


def column(trace, name):
    return [getattr(job, name) for job in trace.jobs]


def mooncake(timestamp, ids=(0, 1), **more):
    lengths = {"input_length": 512 * len(ids), "output_length": 0}
    return {"timestamp": timestamp, "hash_ids": ids} | lengths | more


def bailian(chat_id, parent, timestamp, ids):
    names = {"chat_id": chat_id, "parent_chat_id": parent, "turn": 1 + (parent >= 0)}
    return mooncake(timestamp, ids, input_length=16 * len(ids) - 3, type="text", **names)


BAILIAN = [
    bailian(7, -1, 60.5, [1, 2, 3]),
    bailian(8, -1, 61.0, [1, 4]),
    bailian(9, 7, 62.5, [1, 2, 5, 6]),
    bailian(10, 9, 63.5, [1, 2, 5, 7, 8]),
    bailian(11, 3, 64.5, [9, 10]),
]


@pytest.mark.parametrize("rows", [BAILIAN, BAILIAN[::-1]])
def test_bailian_rows_are_timed_in_seconds_and_chained_by_their_parents(understood, rows):
    trace, reading = understood(rows)
    assert (column(trace, "time_s"), trace.requests_per_s) == ([0, 0.5, 2, 3, 4], 1)
    assert (trace.block_size, column(trace, "conversation")) == (16, [0, 1, 0, 0, 4])
    assert pooled_hit_rate(trace, 10**9) == (1 + 2 + 3) * 16 / (16 * 16 - 15)
    assert not reading.notes


def test_simulate_says_what_it_understood(save):
    done = run_kvatlas("simulate", save(BAILIAN), "--policy", "kvatlas")
    assert done.stdout.startswith(
        "5 requests at 1 a second over 4 s, with 3 conversations (Bailian, times in s, blocks of 16"
    )


def later(session, delay, tokens, ids):
    lengths = {"input_length": tokens, "output_length": 100}
    return {"session_id": session, "delay": delay, "hash_ids": ids} | lengths


AIPERF = [
    mooncake(0, [0, 1, 2], session_id="a", output_length=400),
    mooncake(1000, [0, 3], session_id="b"),
    later("a", 2500.5, 768, [10, 11]),
    later("b", 0, 512, [10]),
    later("a", 1000, 100, [12]),
]


def test_aiperf_turns_add_their_input_to_the_prompt_and_reply_before(understood):
    trace, reading = understood(AIPERF)
    a, b = ([job for job in trace.jobs if job.conversation == number] for number in (0, 1))
    assert [job.tokens for job in a] == [1536, 1536 + 400 + 768, 2704 + 100 + 100]
    assert [job.think_s for job in a] == pytest.approx([None, 2.5005, 1])
    assert [job.time_s for job in a] == pytest.approx([0, 4 + 2.5005, 6.5005 + 1 + 1])
    assert [job.tokens for job in b] == [1024, 1536]
    reused_blocks = 1 + 2 + 3 + 5
    assert pooled_hit_rate(trace, 10**9) == reused_blocks * 512 / sum(column(trace, "tokens"))
    assert (reading.format, reading.notes) == ("aiperf", [])


def test_sessions_whose_rows_are_whole_prompts_are_not_added_up(understood):
    trace, _ = understood([mooncake(0, session_id=1), mooncake(900, [0, 1, 2], session_id=1)])
    assert (column(trace, "tokens"), column(trace, "conversation")) == ([1024, 1536], [0, 0])


def test_sessions_that_all_start_at_once_point_to_clients(understood):
    _, reading = understood([mooncake(0, session_id=name) for name in "ab"])
    assert "--clients" in reading.notes[0]


def test_a_turn_ahead_of_its_sessions_start_is_refused(understood):
    with pytest.raises(SetupError, match=r"line 1: .* must be in order"):
        understood(AIPERF[::-1])


@pytest.mark.parametrize("rows", [BAILIAN, AIPERF, [[1] * 20, [1] * 40], [{"tokens": [5] * 20}]])
@pytest.mark.parametrize("indent", [None, 2])
def test_one_array_and_indented_rows_read_as_json_lines_do(understood, rows, indent):
    def jobs(content):
        return [(job.time_s, job.tokens, job.keys) for job in understood(content)[0].jobs]

    assert jobs(json.dumps(rows, indent=indent)) == jobs(rows)
    assert jobs("\n".join(json.dumps(row, indent=indent) for row in rows)) == jobs(rows)


AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.6805900,374,44\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (AZURE, "CSV table without block ids .* share a prefix.* What works .*--record"),
        ("Azure trace\n\n" + AZURE.replace(",", ";"), "CSV table without block ids"),
        ([{"timestamp": 0, "input_length": 5}], "no `hash_ids`.* share a prefix.* What works"),
        ("PAR1\0\0", "is not JSON: it begins with 'PAR1"),
        (json.dumps([mooncake(0), {"timestamp": 1}]), "item 2: .*`input_length`"),
        (json.dumps(BAILIAN, indent=1)[:-30], "or one JSON array; .* at line"),
        ("[]", "holds no requests"),
        ([{"messages": []}], "--tokenizer"),
        ([{"tokens": [1], "timestamp": "3 May"}], "'3 May' is no number"),
    ],
)
def test_what_cannot_be_replayed_says_what_it_lacks(understood, content, message):
    with pytest.raises(SetupError, match=message):
        understood(content)


def test_a_unit_that_gives_an_unlikely_rate_is_doubted_until_a_flag_settles_it(save):
    path = save([mooncake(n) for n in range(200)])
    flags = "simulate", path, "--policy", "kvatlas", "--json"
    doubted, settled = run_kvatlas(*flags), run_kvatlas(*flags, "--time-unit", "s")
    assert "lasts 0.199 s; as s it would last 3.3 min. Settle it with --time-unit" in doubted.stderr
    assert (json.loads(settled.stdout)["duration_s"], settled.stderr) == (199, "")


def test_bailian_rows_in_ms_are_doubted(understood):
    rows = [row | {"timestamp": row["timestamp"] * 1000} for row in BAILIAN]
    assert "--time-unit ms" in understood(rows)[1].notes[0]
    assert understood(rows, time_unit=TimeUnit.MS)[0].requests_per_s == pytest.approx(1)


@pytest.mark.parametrize("per_s", [1, 10**3, 10**6, 10**9])
def test_times_since_1970_show_their_own_unit(understood, per_s):
    trace, reading = understood([mooncake((1_760_000_000 + n) * per_s) for n in (0, 2)])
    assert (column(trace, "time_s"), reading.notes) == (pytest.approx([0, 2]), [])


def chat(*texts, **more):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"model": "m", "messages": messages} | more


@pytest.fixture
def tokenizer(tmp_path):
    write_tokenizer(tmp_path / "tokenizer")
    return str(tmp_path / "tokenizer")


def test_request_bodies_are_tokenized_and_their_conversations_found(understood, tokenizer):
    text = "a long question " * 20
    rows = [
        chat(text, max_tokens=4096, timestamp="2026-01-01T10:00:00Z"),
        {
            "body": chat(text, cache_salt="s", max_tokens=7),
            "timestamp": "2026-01-01T11:00:01+01:00",
        },
        chat(text, "yes", "and then?", output_length=900, timestamp="2026-01-01 10:00:05"),
        {"model": "m", "prompt": "other " * 9, "timestamp": "2026-01-01T10:00:06Z"},
    ]
    trace, reading = understood(rows, tokenizer=tokenizer)
    first, salted, second, _ = trace.jobs
    assert column(trace, "time_s") == [0, 1, 5, 6]
    assert column(trace, "output_tokens") == [128, 7, 900, 128]
    assert column(trace, "conversation") == [1, None, 1, None]
    assert first.tokens > len(text) and second.keys.startswith(first.keys)
    assert not set(first.path) & set(salted.path)
    assert (reading.model, reading.notes) == ("m", [])


def test_questions_on_one_document_are_no_conversation(understood, tokenizer):
    rows = [chat("a document " * 40 + letter * (40 + n)) for n, letter in enumerate("abcd")]
    assert column(understood(rows, tokenizer=tokenizer)[0], "conversation") == [None] * 4


def test_bodies_that_only_an_engine_can_tokenize_are_counted(understood, tokenizer):
    image = chat([{"type": "image_url", "image_url": {"url": "data:,"}}])
    trace, reading = understood([chat("a"), image, chat("b")], tokenizer=tokenizer)
    assert len(trace.jobs) == 2
    assert "Left out 1 requests, such as line 2" in reading.notes[0]
    assert "10 requests a second" in reading.notes[1]


def test_a_coding_agents_request_may_lack_ids(understood):
    bare = {"t": 0, "in": 128, "out": 5}
    requests = [bare, bare | {"t": 1, "hash_ids": [1, 2]}, bare | {"t": 2, "hash_ids": [1, 2]}]
    trace, reading = understood([{"requests": requests}])
    assert pooled_hit_rate(trace, 10**9) == 1 / 6  # the last block is always recomputed
    assert reading.notes == ["Requests without `hash_ids` (1) never hit the cache."]


@pytest.mark.parametrize("nulls", [{}, dict.fromkeys(["timestamp", "output_length", "hash_ids"])])
def test_mooncake_rows_need_only_an_input_length(understood, nulls):
    bare = nulls | {"input_length": 1024}
    trace, reading = understood([bare, *[bare | {"hash_ids": [1, 2]}] * 2])
    assert (column(trace, "time_s"), column(trace, "output_tokens")) == ([0, 0.1, 0.2], [128] * 3)
    assert pooled_hit_rate(trace, 10**9) == 1 / 6  # the last block is always recomputed
    assert len(reading.notes) == 3


def test_an_aiperf_session_needs_no_ids_or_output_lengths(understood):
    first = {"session_id": "a", "input_length": 1024}
    trace, _ = understood([first, first | {"delay": 2000}])
    assert column(trace, "tokens") == [1024, 1024 + 128 + 1024]
    assert column(trace, "time_s") == pytest.approx([0, 1.28 + 2])
    assert pooled_hit_rate(trace, 10**9) == 1024 / 3200


TEXT = "a long question " * 20


@pytest.mark.parametrize(
    "rows",
    [
        [{"text_input": TEXT, "output_length": 7, "model": "m", "hash_ids": None}] * 2,
        [{"payload": chat(TEXT, max_tokens=7)}] * 2,
        [{"requests": [chat(TEXT)] * 2, "output_length": 7}],
        [{"requests": [{"custom_id": "a", "params": chat(TEXT, max_tokens=7)}]}] * 2,
        [{"payloads": [chat(TEXT, max_tokens=7)] * 2}, {"requests": []}],
    ],
    ids=["text_input", "payload", "requests", "batch", "payloads"],
)
def test_wrapped_and_listed_requests_read_as_bare_ones_do(understood, tokenizer, rows):
    def jobs(content):
        trace, _ = understood(content, tokenizer=tokenizer)
        return [(job.time_s, job.tokens, job.output_tokens, job.keys) for job in trace.jobs]

    assert jobs(rows) == jobs([chat(TEXT, max_tokens=7)] * 2)
    with pytest.raises(SetupError, match="give --tokenizer"):
        understood(rows)


def test_a_payload_with_a_delay_follows_the_reply_before(understood, tokenizer):
    rows = [
        {"session_id": "a", "timestamp": 5000, "payload": chat(TEXT), "output_length": 100},
        {"session_id": "b", "timestamp": 6000, "payload": chat("other")},
        {"session_id": "a", "delay": 2000, "payload": chat(TEXT, "yes", "and then?")},
    ]
    trace, _ = understood(rows, tokenizer=tokenizer)
    assert (column(trace, "time_s"), column(trace, "conversation")) == ([0, 1, 3], [0, 1, 0])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"session_id": "a", "text_input": "hi"}] * 2, "line 2: .* new messages.* What works"),
        ([chat("hi", assistant_responses="live")], "line 1: .* new messages.* What works"),
        ([mooncake(0), {"text_input": "hi"}], "line 2: this row has text.* one kind"),
        ([mooncake(0), mooncake(None)], "line 2: either every row has a `timestamp`"),
        ([{"requests": ["hi", "ho"]}], "line 1, request 1: expected .* What works"),
    ],
)
def test_unreadable_aiperf_and_listed_rows_say_what_works(understood, tokenizer, rows, message):
    with pytest.raises(SetupError, match=message):
        understood(rows, tokenizer=tokenizer)
