import json

import pytest

from kvatlas_sim.plan import split_nodes
from kvatlas_sim.replay import POLICIES
from tests.support.processes import run_kvatlas


@pytest.fixture
def trace(tmp_path):
    rows = [
        {"timestamp": 500 * n, "input_length": 1025, "output_length": 9, "hash_ids": [0, n % 5, n]}
        for n in range(50)
    ]
    ids = list(range(100, 100 + 10**6 // 512))
    rows.append({"timestamp": 9, "input_length": 10**6, "output_length": 1, "hash_ids": ids})
    path = tmp_path / "trace.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def output(*arguments):
    done = run_kvatlas(*arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_simulate_reports_every_policy_as_json(trace):
    flags = "--nodes", 4, "--cache-tokens", 9_000, "--speedup", 2, "--json"
    report = json.loads(output("simulate", trace, *flags))
    assert (report["requests"], report["oversized_requests"], report["requests_per_s"]) == (
        50,
        1,
        4,
    )
    assert report["pooled_lru_hit_rate"] == (49 + 45) * 512 / (50 * 1025)
    assert list(report["policies"]) == list(POLICIES)
    ours, blind = report["policies"]["kvatlas"], report["policies"]["round-robin"]
    assert ours["hit_rate"] > blind["hit_rate"]
    assert 0 < ours["ttft_mean_s"] < blind["ttft_mean_s"] < blind["ttft_p90_s"]


def test_simulate_prints_a_table_and_draws_a_plot(trace, tmp_path):
    flags = "--policy", "kvatlas", "llm-d", "--capacity-p90-s", 0.05, "--plot", tmp_path / "a.svg"
    lines = output("simulate", trace, *flags).splitlines()
    assert [line.split()[0] for line in lines[1:5]] == ["Left", "policy", "kvatlas", "llm-d"]
    assert lines[2].split()[-1] == "capacity"
    assert "llm-d" in (tmp_path / "a.svg").read_text()


def test_a_trace_too_short_to_overload_the_fleet_has_no_capacity_figure(trace):
    flags = "--policy", "kvatlas", "--capacity-p90-s", 100
    assert output("simulate", trace, *flags).splitlines()[3].split()[-1] == "any"
    report = json.loads(output("simulate", trace, *flags, "--json"))
    assert report["policies"]["kvatlas"]["capacity_speedup"] is None


def test_a_slow_trace_shows_its_rate_and_may_follow_the_policies(trace):
    text = output("simulate", "--speedup", 0.01, "--policy", "kvatlas", "llm-d", "sglang", trace)
    lines = text.splitlines()
    assert lines[0].startswith("50 requests at 0.02 a second")
    assert [line.split()[0] for line in lines[3:6]] == ["kvatlas", "llm-d", "sglang"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simulate", "chats"], "workloads are families, chat, documents"),
        (["simulate", "chat", "--policy", "best"], "no policy 'best'"),
        (["simulate", "chat", "--speedup", "nan"], "--speedup takes numbers"),
        (["simulate", "chat", "--cache-tokens", "5"], "no request of chat fits"),
        (["plan", "--hot-share", "20"], "--hot-share is 20"),
        (["plan", "--traffic", "llama"], "expected MODEL=AMOUNT"),
        (["plan", "--nodes", "1", "--traffic", "a=1", "--traffic", "b=1"], "need a node each"),
    ],
)
def test_bad_flags_get_one_line_that_names_the_cause(arguments, message):
    done = run_kvatlas(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert message in done.stderr


def test_plan_sizes_the_worked_example():
    plan = json.loads(output("plan", "--hot-share", 0.2, "--json"))
    assert (plan["prefix_mb"], plan["copies_per_node"], plan["families_per_node"]) == (384, 20, 8)
    assert (plan["least_cache_gb"], plan["hit_rate"], plan["copies_paid"]) == (3.072, 1, 64)
    assert plan["busiest_node_share"] == pytest.approx(0.289, abs=0.0005)
    text = output("plan", "--cache-gb", 2)
    assert all(part in text for part in ("5 in 2 GB", "62.5%", "$23,302"))


@pytest.mark.parametrize("prefix_tokens", [1, 1_200, 1_201])
def test_the_least_cache_that_plan_prints_is_enough(prefix_tokens):
    flags = "plan", "--prefix-tokens", prefix_tokens
    least_gb = output(*flags).splitlines()[3].split()[-2]
    assert json.loads(output(*flags, "--cache-gb", least_gb, "--json"))["hit_rate"] == 1


def test_nodes_split_by_traffic_and_every_model_gets_one():
    assert split_nodes(8, {"a": 75, "b": 25}) == {"a": 6, "b": 2}
    assert split_nodes(8, {"a": 700, "b": 299, "c": 1}) == {"a": 5, "b": 2, "c": 1}
