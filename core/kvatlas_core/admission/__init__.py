"""Admission control: queues requests until a node is ready for them. Start at queue.py."""
