"""How far a request has got on its node."""

from enum import Enum, auto


class Stage(Enum):
    PLACED = auto()  # it is booked, and the caller has seen nothing but keep-alives
    STARTED = auto()  # the caller has a stream's opening events, so no fallback may start it over
    GENERATING = auto()  # prefill is over
    COMPLETE = auto()  # the whole response has come
    REJECTED = auto()  # the node cannot have run it, so a fallback may
    FAILED = auto()  # it may have run, so only a `Rescue` may take it elsewhere
    GAVE_UP = auto()  # the stream ended in good order, with an event that says the engine failed


_ENDS = {Stage.COMPLETE, Stage.FAILED, Stage.GAVE_UP}

# Any other step is ignored. So the first failure counts, and nothing after a response's end does.
_NEXT = {
    Stage.PLACED: {Stage.STARTED, Stage.GENERATING, Stage.REJECTED, *_ENDS},
    Stage.STARTED: {Stage.GENERATING, *_ENDS},
    Stage.GENERATING: _ENDS,
}


class Progress:
    """Of one attempt. A move to a fallback node begins a new one."""

    def __init__(self) -> None:
        self.stage = Stage.PLACED
        self.has_spoken = False  # the caller has had more than keep-alives

    @property
    def is_over(self) -> bool:
        return self.stage not in _NEXT

    def advance(self, stage: Stage) -> bool:
        """False if that is no step from the present stage."""
        if stage not in _NEXT.get(self.stage, ()):
            return False
        self.stage = stage
        self.has_spoken = self.has_spoken or stage in (Stage.STARTED, Stage.GENERATING)
        return True
