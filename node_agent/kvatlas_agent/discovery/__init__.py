"""`--discover`: engines that come and go while the agent runs.

A source (`file`, `dns` or `kubernetes`) lists engines. The `roster` starts and ends a
`DiscoveredEngine` for each, and does with it what the server asks of this replica.
"""
