"""Stored responses, by the exact request or by its meaning."""
