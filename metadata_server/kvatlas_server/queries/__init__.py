"""Answering routers. Start at dispatcher.py."""
