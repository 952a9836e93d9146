"""Hits and false hits of the gateway's semantic cache with its defaults, on model-labelled pairs.

Each pair's first question is asked, and then its second, under a system prompt of the pair's own,
so that it can match nothing but its partner. The thresholds were chosen on the `tuning` pairs. The
`test` pairs were written afterwards, and must have no part in choosing them.
"""

import argparse
import csv
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from benchmarks.gateway.routing import CHAT, chat, connect, gateway_before, post
from benchmarks.harness.tables import print_table
from tests.support.processes import Process, accepts_connections, free_port, wait_until

MODELS = Path(__file__).parents[2] / "deploy" / "semantic_models.py"
SAME = ("paraphrase", "respelling")  # one answer fits both questions; in other kinds it does not


def read_pairs(name):
    lines = Path(__file__).with_name(f"semantic_{name}.txt").read_text("utf-8").splitlines()
    return list(csv.reader((line for line in lines if line[0] != "#"), delimiter="|"))


def hits_of(pairs, port, flags):
    """The pairs that hit, each with the seconds that it took."""
    flags += f"""
        --semantic-cache --semantic-check-share 0 --entailment-url http://127.0.0.1:{port}
        --embeddings-url http://127.0.0.1:{port}/v1 --embeddings-model all-MiniLM-L6-v2
    """
    hits = []
    with gateway_before(1, *flags.split()) as (_, url), connect(url) as gateway:
        for number, pair in enumerate(pairs):
            for question in pair[1:]:
                began = time.monotonic()
                response, *_ = post(gateway, CHAT, chat(f"pair {number}", question, temperature=0))
            if response.getheader("X-Kvatlas-Cache") == "semantic":
                hits.append((pair, time.monotonic() - began))
        gateway.request("GET", "/metrics")
        assert b'result="bypass"' not in gateway.getresponse().read(), "some lookups were skipped"
    return hits


def row(name, port, flags):
    pairs = read_pairs(name)
    hits = hits_of(pairs, port, flags)
    totals, counts = (
        Counter(kind if kind in SAME else "near miss" for kind, *_ in each)
        for each in (pairs, [pair for pair, _ in hits])
    )
    cells = [f"{counts[kind]} of {totals[kind]}" for kind in (*SAME, "near miss")]
    false = "; ".join(" / ".join(pair[1:]) for pair, _ in hits if pair[0] not in SAME)
    return [name, *cells, f"{median(seconds for _, seconds in hits):.2f} s", false]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="one that has aiohttp, torch and transformers")
    parser.add_argument("--pairs", nargs="+", default=["tuning", "test"])
    parser.add_argument("--gateway-flags", default="")
    given, port = parser.parse_args(), free_port()
    with tempfile.TemporaryDirectory() as folder:
        endpoint = Process([given.python, MODELS, "--port", port], Path(folder) / "models.log")
        try:
            address = f"127.0.0.1:{port}"
            wait_until(lambda: accepts_connections(address) or endpoint.popen.poll(), 600)
            assert endpoint.popen.poll() is None, endpoint.log
            heading = [
                "Pairs",
                "Paraphrases",
                "Respellings",
                "Near misses",
                "A hit takes",
                "False hits",
            ]
            print_table(heading, (row(name, port, given.gateway_flags) for name in given.pairs))
        finally:
            endpoint.kill()
