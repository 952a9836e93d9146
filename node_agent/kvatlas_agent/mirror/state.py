"""What a mirror knows besides its blocks. It is saved with every change, so it stays small."""

import math

from msgspec import Struct, field

from kvatlas_agent.events.decode import Stored
from kvatlas_core.index.planes import Group, Tier
from kvatlas_core.keys import GRAIN, KEY_BYTES

FULL_ATTENTION = {"full_attention", "mla_attention", "sink_full_attention"}
SLIDING_WINDOW = {"sliding_window", "sliding_window_mla"}


class GroupState(Struct):
    index: int  # the engine's number for this attention group
    block_size: int
    kind: str | None
    window_tokens: int | None
    # Whether `block_size` comes from a GPU event. Other tiers may store larger blocks, so a size
    # from one of them is only a first guess.
    from_gpu: bool
    # By tier, how many of the mirror's blocks make one block of that tier.
    pieces: dict[int, int] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The mirror's block: the engine's, cut if need be into pages that divide a grain."""
        return math.gcd(self.block_size, GRAIN) if self.block_size % GRAIN else self.block_size

    @property
    def needs(self) -> Group:
        blocks = 0
        if self.kind == "mamba":
            blocks = 1
        elif self.kind in SLIDING_WINDOW and self.window_tokens:
            blocks = max(1, math.ceil((self.window_tokens - 1) / self.block_size))
        step = max(self.size, GRAIN)
        return Group(step // GRAIN, math.ceil(blocks * self.block_size / step))


class MirrorState(Struct):
    """All of a mirror but its blocks."""

    groups: list[GroupState] = field(default_factory=list)
    incomplete_reason: str = ""
    orphans: int = 0
    slack_tokens: int = 0
    # If set, other tiers get credit only for blocks that were seen on the GPU. Their events show
    # neither salt, media nor weight version, so this is set once any of those matters.
    gpu_first: bool = False
    adapters_seen: bool = False
    passed_over: str = ""  # why the last skipped store event could not be claimed
    passed_over_age: int = 0
    # The anchor hashes of the adoptions that a request's outcome has yet to confirm.
    on_trial: list[int] = field(default_factory=list)
    shared_store: str = ""
    shared_media: frozenset[str] = frozenset()
    # The tiers whose contents may survive a flush of the engine.
    lasting_tiers: set[int] = field(default_factory=set)
    # The tiers that have ever reported a removal.
    removing_tiers: set[int] = field(default_factory=set)
    # The most combinations of salt and adapter that one chunk's hash has stood for.
    aliases: int = 1

    def __post_init__(self) -> None:
        self.lasting_tiers |= {t for group in self.groups for t in group.pieces if t >= Tier.DISK}

    def proves_ancestors(self, group: GroupState) -> bool:
        """Whether a GPU store in this group shows that all the blocks before it are resident."""
        return group.kind in FULL_ATTENTION or (group.kind is None and len(self.groups) == 1)

    def pass_over(self, event: Stored | None, why: str) -> None:
        if event and not event.hashes:
            return
        self.orphans += len(event.hashes) // KEY_BYTES if event else 1
        where = f" on {event.medium or 'GPU':.40}" if event else ""
        self.passed_over = f"blocks that the engine stored{where} were passed over: {why}"
        self.passed_over_age = 0
