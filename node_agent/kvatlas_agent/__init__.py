"""The agent: mirrors the caches of engines, and streams their keys to the servers.

    subscriber -> ranks -> sequencer -> node (versions, mirror) -> deltas -> sender -> link
    http, poller ------------------------^        `-> checkpoints -> directory

`subscriber`, `http`, `poller`, `link`, `directory`, `drain` and `drain_socket` do the I/O, and
`lifecycle`, `host` and `agent` run them. The rest are plain objects without I/O or a clock.
With `--discover`, `discovery` starts and ends a `lifecycle` for each engine that it finds.
"""
