"""`kvatlas gateway --workers`."""

import contextlib
import json
import os
import re
import signal
import socket
from functools import partial

import openai

from tests.cli.test_companions import children, runs, start
from tests.gateway.rig import Caller, new_text, user
from tests.support.engines import Fleet, SimulatedEngine, fetch
from tests.support.processes import accepts_connections, free_address, run_kvatlas, wait_until


def workers(process, count):
    """The ids of the first `count` that served."""

    def found():
        return [int(pid) for pid in re.findall(r"worker (\d+) is serving", process.log)]

    wait_until(lambda: len(found()) >= count, 60)
    return found()[:count]


@contextlib.contextmanager
def frozen(pid):
    """Meanwhile the other worker gets every new connection."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def ask(caller, text):
    body = {"model": "sim", "messages": user(text), "max_tokens": 1}
    assert fetch(f"{caller.url}/v1/chat/completions", body)[0] == 200


def test_workers_act_as_one_gateway_through_the_death_of_one_and_end_with_a_killed_parent(
    processes,
):
    trace, text = processes.folder / "trace.jsonl", new_text()
    with SimulatedEngine() as engine:
        process, caller = start(processes, [engine], "--workers", 2, "--record", trace)
        first, second = workers(process, 2)
        for other in (first, second):
            with frozen(other):
                caller.wait_until_ready()
                ask(caller, text)
                ask(caller, text)
        wait_until(lambda: caller.metric("requests_total", status="200") == 4)
        assert caller.metric("request_seconds_count") == 4
        assert caller.metric("request_seconds_bucket", le="+Inf") == 4
        ratio = caller.metric("cached_tokens_total") / caller.metric("prompt_tokens_total")
        assert caller.metric("hit_ratio", layer="prefix") == ratio > 0
        wait_until(lambda: trace.read_text().count("\n") == 4)
        assert len({json.loads(line)["blocks"] for line in trace.read_text().splitlines()}) == 1

        host, port = caller.address.split(":")
        with socket.socket() as stalled:
            with frozen(second):
                stalled.connect((host, int(port)))
                stalled.sendall(b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n")
                wait_until(lambda: caller.metric("in_flight") == 1)
                assert caller.metric("requests_total") == 4
            os.kill(first, signal.SIGKILL)
            wait_until(lambda: f"worker {first} ended with signal 9" in process.log)
        assert caller.metric("in_flight") == 0
        assert caller.metric("requests_total") == 4
        workers(process, 3)
        with frozen(second):
            caller.wait_until_ready()
            ask(caller, text)
        wait_until(lambda: caller.metric("requests_total") == 5)

        family = children(process)
        process.kill()
        wait_until(lambda: not any(map(runs, family)))
        assert not accepts_connections(caller.address)


def test_a_stopping_gateway_frees_its_port_and_lets_its_workers_finish(processes):
    with Fleet(processes, 1, decode_s_per_token=0.02, reply_tokens=100) as fleet:
        caller = Caller(free_address())
        processes.closing(caller.openai)
        flags = ["--server", fleet.server.address, "--listen", caller.address, "--workers", 2]
        process = processes.kvatlas("gateway", *flags)
        pids = workers(process, 2)
        chat = partial(caller.chat, new_text(), stream=True, max_tokens=50)
        _, stream = wait_until(chat, retry_on=openai.InternalServerError)  # until it knows the pool
        process.popen.terminate()
        wait_until(lambda: not accepts_connections(caller.address))
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert process.popen.wait(30) == 0
        assert not any(map(runs, pids))


def test_a_bad_setting_is_told_once_and_ends_the_gateway(tmp_path):
    (keys := tmp_path / "keys").write_text("# none\n")
    flags = ["--server", free_address(), "--listen", free_address(), "--api-keys-file", keys]
    result = run_kvatlas("gateway", "--workers", 3, *flags, env={"KVATLAS_KEY_SECRET": "secret"})
    assert result.returncode == 1
    assert result.stderr.count("holds only comments") == 1
    assert "Traceback" not in result.stderr
