"""How much work one engine has done during the audit, by its own counters."""

import contextlib
from collections import defaultdict

from kvatlas import SetupError
from kvatlas_agent.engine.http import EngineHttp
from kvatlas_agent.engine.scrape import read_totals
from kvatlas_engines import EngineAdapter
from kvatlas_engines.discovery import EngineError, Total


class EngineTotals:
    def __init__(self, http: EngineHttp, adapter: EngineAdapter) -> None:
        self._http, self._adapter = http, adapter
        self._last: dict[Total, float] | None = None
        self.growth: defaultdict[Total, float] = defaultdict(float)  # since the first reading

    @property
    def was_read(self) -> bool:
        return self._last is not None

    async def read(self) -> None:
        with contextlib.suppress(EngineError, SetupError):  # the next reading makes up for it
            if (text := await self._http.metrics()) is not None:
                self._add(read_totals(text, self._adapter))

    def _add(self, totals: dict[Total, float]) -> None:
        last, self._last = self._last, totals
        if last is None:
            return
        has_restarted = any(totals.get(total, 0.0) < value for total, value in last.items())
        for total, value in totals.items():
            self.growth[total] += value - (0.0 if has_restarted else last.get(total, 0.0))
