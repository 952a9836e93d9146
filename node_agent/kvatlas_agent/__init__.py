"""The agent: mirrors the caches of one host's engines, and streams their keys to the servers.

    subscriber -> stream -> follower -> node (weights, mirror) -> deltas -> sender -> link
    probe, watch ----------------------^        `-> checkpoints -> store

`subscriber`, `probe`, `watch`, `link` and `store` do the I/O, and `engine`, `host` and `agent`
run them. The rest are plain objects without I/O or a clock. Of the two compiled modules, `_wire`
reads msgpack and `_blocks` is the mirror's table; the rules for what to claim are in `mirror`.
"""
