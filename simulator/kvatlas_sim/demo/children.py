"""The demo's server and agents: real processes, which end when the demo does."""

import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn, Self

from kvatlas import SetupError

GRACE_S = 5.0


class Children:
    def __init__(self) -> None:
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="kvatlas-demo-")
        self._folder = Path(self._scratch.name)

    def start(self, name: str, *arguments: str) -> None:
        """Run `kvatlas ARGUMENTS` with a data directory and a log of its own."""
        command = [sys.executable, "-m", "kvatlas_cli", *arguments]
        with (self._folder / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                [*command, "--data-dir", self._folder / name],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    async def watch(self) -> NoReturn:
        """Fail as soon as any of them ends."""
        while True:
            for name, process in self._processes.items():
                if (status := process.poll()) is not None:
                    how = f"signal {-status}" if status < 0 else f"status {status}"
                    raise SetupError(
                        f"the demo's {name} ended with {how}; {self._last_words(name)}"
                    )
            await asyncio.sleep(0.1)

    def _last_words(self, name: str) -> str:
        lines = (self._folder / f"{name}.log").read_text(errors="replace").splitlines()
        return f"its log ends: {lines[-1]}" if lines else "its log is empty"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.terminate()
        deadline = time.monotonic() + GRACE_S
        for process in self._processes.values():
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self._scratch.cleanup()
