"""The manual's examples run as they are printed, with free ports in place of the usual ones."""

import ast
import asyncio
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import pytest
from typer.core import TyperGroup

import kvatlas
from kvatlas_cli.main import load_command
from tests.gateway.rig import Gateway, bookings
from tests.install.test_manual import CHECKOUT, PAGES
from tests.support.engines import Fleet, SimulatedEngine, fetch
from tests.support.misses import words
from tests.support.processes import Processes, free_port, run_kvatlas, wait_until
from tests.support.tokenizer_files import write_tokenizer
from tests.support.warming import cached_share

TOKENS = list(range(100, 400))


def blocks(page, language):
    text = (CHECKOUT / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(page):
    """The arguments of each `kvatlas` command in a page's shell examples."""
    text = "".join(blocks(page, "(?:sh|console)")).replace("\\\n", " ")
    found = re.findall(r"(?:^|[$|] |=\S+ )kvatlas (.*?)(?: &)?$", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]


async def run_python(page, replacing, **names):
    """Runs the page's example, and returns the names that it defined."""
    (source,) = blocks(page, "python")
    for old, new in replacing.items():
        assert old in source
        source = source.replace(old, new)
    code = compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if asyncio.iscoroutine(running := eval(code, names)):
        await running
    return names


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with (
        Processes(tmp_path_factory.mktemp("manual")) as processes,
        Fleet(processes, model="llama") as started,
    ):
        yield started
        wait_until(lambda: bookings(started) == 0)


def test_every_page_with_python_has_a_test_here():
    pages = {page.name for page in PAGES if blocks(page, "python")}
    assert pages == {
        "README.md",
        "admission.md",
        "api.md",
        "gateway.md",
        "keeping.md",
        "misses.md",
        "policies.md",
        "text.md",
    }


def test_the_examples_on_keeping_warm_the_cache(fleet):
    with Gateway(fleet) as gateway:
        clients = gateway.anthropic(), gateway.openai
        for example, client in zip(
            blocks("docs/guides/keeping.md", "python"), clients, strict=True
        ):
            exec(example, {"client": client, "manual": (manual := words(300))})
            fleet.settle()
            assert cached_share(gateway, manual) > 0.9


def test_the_examples_on_misses_name_the_change(fleet, capsys):
    for_anthropic, for_openai, for_routers = blocks("docs/guides/misses.md", "python")
    asked = [{"role": "user", "content": "Why? " * 200}]
    with Gateway(fleet) as gateway:
        request = {"model": "llama", "max_tokens": 1, "messages": asked, "system": "One"}
        names = {"request": request, "next_request": request | {"system": "Two"}}
        exec(for_anthropic, names | {"client": gateway.anthropic()})
        request = {"model": "llama", "max_output_tokens": 1, "input": asked, "instructions": "One"}
        names = {"client": gateway.openai, "first": gateway.openai.responses.create(**request)}
        exec(for_openai, names | {"next_request": request | {"instructions": "Three"}})
    names = {"atlas": fleet.client, "tools": [], "messages": asked, "salt": "s", "request_id": "r"}
    for number in (1, 2):
        exec(for_routers, ran := names | {"system": number, "tokens": [number] * 300})
        ran["placement"].finish()
    printed = ["system_changed", "cache_miss", "new", "changed", "system"]
    assert capsys.readouterr().out.split() == printed


@pytest.mark.parametrize("page", [p for p in PAGES if commands(p)], ids=lambda page: page.name)
def test_every_command_has_the_flags_that_it_is_shown_with(page):
    for name, *arguments in commands(page):
        command = load_command(name)
        if isinstance(command, TyperGroup):
            command = command.commands[arguments.pop(0)]
        flags = {flag for option in command.params for flag in option.opts + option.secondary_opts}
        assert {word for word in arguments if word.startswith("--")} <= flags


async def test_the_readmes_router_finds_its_prompt_again(fleet):
    names = await run_python("README.md", {"127.0.0.1:7400": fleet.server.address})
    with names["atlas"]:
        assert names["complete"](TOKENS)
        fleet.settle()
        assert max(o.cached_tokens for o in fleet.client.overlap("llama", TOKENS).values()) == 288


async def test_the_async_client(fleet):
    async def send(placement, tokens):
        return SimpleNamespace(cached_tokens=0)

    servers = {'"atlas-0:7400", "atlas-1:7400"': repr(fleet.server.address)}
    names = await run_python("docs/reference/api.md", servers, send=send, tokens=TOKENS[::-1])
    assert not names["placement"].degraded


async def test_a_request_that_may_wait(fleet):
    given = {"atlas": fleet.client, "kvatlas": kvatlas, "tokens": TOKENS}
    names = await run_python("docs/guides/admission.md", {"return ": ""}, **given)
    with names["placement"] as placement:
        assert fleet.engine_of(placement.node)


async def test_the_openai_client_at_a_gateway(fleet, capsys):
    with Gateway(fleet) as gateway:
        await run_python("docs/guides/gateway.md", {"127.0.0.1:7402": gateway.address})
    assert fleet.engine_of(capsys.readouterr().out.split()[0])


async def test_a_router_that_reads_text(fleet, tmp_path):
    async def send(placement, body):
        _, reply = fetch(f"{placement.endpoint}/v1/chat/completions", body)
        return SimpleNamespace(**json.loads(reply)["usage"], cached_tokens=0)

    body = {"model": "llama", "messages": [{"role": "user", "content": "Hello"}]}
    replacing = {"Qwen/Qwen3-8B": str(write_tokenizer(tmp_path / "model")), '"qwen"': '"llama"'}
    async with aiohttp.ClientSession() as http, kvatlas.AsyncClient(fleet.server.address) as atlas:
        given = {"session": http, "engine_url": fleet.engines[0].url, "atlas": atlas}
        names = await run_python("docs/guides/text.md", replacing, body=body, send=send, **given)
        await names["reader"].close()
    assert len(names["prompt"].tokens) == names["usage"].prompt_tokens


def test_a_policy_of_ones_own_is_simulated(tmp_path):
    (tmp_path / "short_queue.py").write_text(*blocks("docs/guides/policies.md", "python"))
    command = [Path(sys.executable).with_name("kvatlas"), *commands("docs/guides/policies.md")[0]]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0 and "ShortQueue" in ended.stdout, ended.stderr


def test_the_plan_is_what_the_page_shows():
    (shown,) = blocks("docs/guides/simulator.md", "console")
    output = run_kvatlas(*commands("docs/guides/simulator.md")[-1]).stdout
    assert output.split() == shown.replace("\\\n", " ").partition("\n")[2].split()


def test_the_audit(processes):
    (arguments,) = commands("docs/getting-started/audit.md")
    with SimulatedEngine() as first, SimulatedEngine() as second:
        page = processes.folder / "audit.html"
        own = {"http://127.0.0.1:8000": first.url, "http://127.0.0.1:8001": second.url}
        own |= {"600": "0.5", "audit.html": page}
        ended = run_kvatlas(*(own.get(word, word) for word in arguments))
    assert "sim: 2 nodes" in ended.stdout and "sim: 2 nodes" in page.read_text(), ended.stderr


def test_the_first_fleet(processes):
    installation, *lines = "".join(blocks("docs/getting-started/first-fleet.md", "sh")).splitlines()
    assert "pip install" in installation
    # The page numbers the engines' ports by their last digit.
    script = "\n".join(lines).replace("127.0.0.1:7402", f"127.0.0.1:{(gateway := free_port())}")
    for stem in ("800", "555", "565"):
        ports = [free_port(), free_port()]
        script = script.replace(f"{stem}$n", f"$((n ? {ports[1]} : {ports[0]}))")
        script = re.sub(
            rf":{stem}([01])\b", lambda found, ports=ports: f":{ports[int(found[1])]}", script
        )
    script = script.replace(
        "kvatlas gateway", f"kvatlas gateway 2>log --listen 127.0.0.1:{gateway}"
    )
    # If the server's usual port is taken, the gateway's log names another.
    script = re.sub(
        "kvatlas (status|requests)", r"\g<0> $(grep -o -- '--server 127.*' log)", script
    )
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": str(processes.folder),
    }
    shell = processes.program("bash", "-ec", f"cd {processes.folder}\n{script}\nwait", env=env)
    assert shell.popen.wait(100) == 0
    first, second, _ = re.findall(r"(?i)^x-kvatlas-node: (\S+)", shell.log, re.MULTILINE)
    cached = re.findall(r"(?i)^x-kvatlas-cached-tokens: (\d+)", shell.log, re.MULTILINE)
    assert first == second and int(cached[0]) == 0 < 250 < int(cached[1])
    assert re.search(r"(?i)x-kvatlas-changed-at: system", shell.log)
