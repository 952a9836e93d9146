"""Each page's shell commands run in order as they are printed, with their ports and host names."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.client.integrations.rig import PATH as PACKAGES
from tests.install.test_examples import blocks
from tests.install.test_manual import CHECKOUT, PAGES
from tests.support.tokenizer_files import write_tokenizer

# Everything in the namespaces ends with their first process.
UNSHARE = "unshare --map-root-user --net --mount --uts --pid --fork --kill-child --mount-proc"
# These are left to test_install.py, `make test-engine` and `make test-fleets`.
NOT_RUN = re.compile(r"^(pip install|make |python -m sglang|.*--discover k8s:).*(\n  .*)*", re.M)


class Reader(NamedTuple):
    before: str  # sets up what the page takes for granted
    shown: str  # a pattern for what must come of it
    after: str = ""
    needs: str = "bash"
    meanwhile: tuple[str, str] = ("", "")  # a command of the page, and what is done just before it


LITELLM = CHECKOUT / ".venv-litellm/bin/litellm"  # from `make test-integrations`
SERVED = "X-Kvatlas-Node: gpu-3:800"
READERS = {
    "README.md": Reader("", "X-Kvatlas-Cached-Tokens: [1-9]", "chat; kvatlas requests"),
    "fleet.md": Reader("", "gpu-3:8000"),
    "admission.md": Reader("fleet", "fair", "kvatlas pool show --model llama"),
    "config.md": Reader(
        "fleet; kvatlas version move v1 --model llama --flushed",
        "requests_per_min: 600",
        "kvatlas config apply shown.yaml; kvatlas config export",
    ),
    "discovery.md": Reader(
        "echo gpu-3:8000 >engines.txt; kvatlas server",
        r"(?s)X-Kvatlas-Node: gpu-3:8000.*follows tcp://192\.0\.2\.3:5557",
        "until grep follows agent.log; do sleep 0.1; done",
    ),
    "envoy.md": Reader("fleet", "(?i)" + SERVED, needs="envoy"),
    "gateway.md": Reader(
        "engine 0; engine 1", SERVED, meanwhile=("kvatlas gateway --server", "stop gateway; fleet")
    ),
    "hit-rate.md": Reader("fleet", "gpu-3:8000"),
    "misses.md": Reader(
        """fleet; kvatlas gateway
        chat -H 'X-Request-Id: 5f0c1e7a9b3d4c62a8e1f0b7c4d92a36' >/dev/null""",
        "5f0c1e7a9b3d4c62a8e1f0b7c4d92a36",
    ),
    "observability.md": Reader("", "serving on", "cat server.log"),
    # Its peer is down, so it serves at home. tests/gateway has peers that answer.
    "peers.md": Reader("fleet; echo 7c1f0e9a54b24d3f8a6e2b9d0c5f7e41 >west-key", SERVED),
    "policies.md": Reader("cp shown.python short_queue.py", "ShortQueue"),
    "security.md": Reader("secrets atlas; engine 0", "connected to the server", "cat agent.log"),
    "simulator.md": Reader(
        "engine 0; export KVATLAS_BUDGET_S=5",
        "round-robin",
        meanwhile=("kvatlas simulate", "for _ in {1..120}; do chat >/dev/null; done; stop gateway"),
    ),
    "tenants.md": Reader("fleet", "search .*600"),
    "text.md": Reader("fleet", SERVED),
    "weights.md": Reader("fleet", r"v2: 0\.1$", "kvatlas config export"),
    "own-router.md": Reader(
        "fleet",
        '"cached_tokens"',
        """curl http://127.0.0.1:7410/v1/completions -d '{"model": "llama", "prompt": [1, 2]}'""",
        needs=str(CHECKOUT / "examples/typescript-router/dist/router.js"),
    ),
    "litellm.md": Reader(
        f"""fleet; engine 1; cp shown.yaml litellm.yaml; PATH+=:{LITELLM.parent}
        export PYTHONPATH={PACKAGES} LITELLM_LOCAL_MODEL_COST_MAP=true""",
        r"^requests +1 +1$",
        needs=str(LITELLM),
    ),
    "cluster.md": Reader(
        "secrets atlas-0; etcd &>etcd.log & answers $! http://etcd-0:2379/health",
        "Changed llama",
        needs="etcd",
    ),
    "placement.md": Reader("fleet", r"0\.5"),
    "api.md": Reader("fleet", "gpu-3:8000", needs="grpcurl"),
}
# The others are `slow`.
IN_EVERY_RUN = {"README.md", "fleet.md", "weights.md", "placement.md", "admission.md"}
IN_TEST_EXAMPLES = {"audit.md", "first-fleet.md"}
# They need a GPU, downloaded models, Docker or a kubelet. tests/deploy renders their Helm commands.
CANNOT_RUN = {"verl.md", "response-cache.md", "deploy.md", "kubernetes.md"}
WITH_COMMANDS = [page for page in PAGES if blocks(page, "sh") and page.name != "commands.md"]


def test_every_page_with_commands_is_run():
    pages = {page.name for page in WITH_COMMANDS}
    assert pages == READERS.keys() | IN_TEST_EXAMPLES | CANNOT_RUN


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.name, marks=[] if page.name in IN_EVERY_RUN else pytest.mark.slow
        )
        for page in WITH_COMMANDS
        if page.name in READERS
    ],
)
def test_a_pages_commands(page, processes):
    reader, folder = READERS[page.name], processes.folder
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    for program in ("unshare", "ip", "curl", "openssl", reader.needs):
        if not (shutil.which(program, path=path) or Path(program).is_file()):
            pytest.skip(f"{program} is not installed")
    if subprocess.run([*UNSHARE.split(), "true"]).returncode:
        pytest.skip("this user may not make namespaces")
    for name in ("deploy", "examples"):
        (folder / name).symlink_to(CHECKOUT / name)
    (folder / "Qwen").mkdir()
    write_tokenizer(folder / "Qwen/Qwen3-8B")
    for language in ("yaml", "python"):
        (folder / f"shown.{language}").write_text("".join(blocks(page, language)))
    commands = NOT_RUN.sub("", "".join(blocks(page, "sh"))).replace("/etc/kvatlas/", "")
    commands = re.sub(r"^(kvatlas .*) &$", r"\1", commands, flags=re.M)  # reader.sh does that
    assert reader.meanwhile[0] in commands
    commands = commands.replace(reader.meanwhile[0], "\n".join(reader.meanwhile[::-1]), 1)
    prelude = Path(__file__).with_name("reader.sh").read_text()
    script = f"cd {folder}\n{prelude}\n{reader.before}\n{commands}\n{reader.after}\nfinish"
    shell = processes.program(
        *UNSHARE.split(), "bash", "-c", script, env={"PATH": path, "HOME": str(folder)}
    )
    assert shell.popen.wait(100) == 0
    assert re.search(reader.shown, shell.log, re.MULTILINE)
    assert [log.name for log in folder.glob("*.log") if "Traceback" in log.read_text()] == []
