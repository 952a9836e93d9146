"""Overflow to peers, which are other kvatlas clusters, and from them.

The server decides whether a request gives way (`kvatlas_core/admission/overflow.py`). `peer` knows
how each peer is doing, `forwarding` carries one request there, and `peering` joins the two ends.
"""
