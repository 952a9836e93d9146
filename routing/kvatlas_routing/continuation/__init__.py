"""Continues a stream on another node when its engine dies.

`rules` says which requests can be continued exactly, `transcript` follows what the caller has been
sent, `cut` finds the tokens to go on from, and `rescue` makes the request for the next node.
"""
