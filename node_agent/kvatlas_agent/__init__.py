"""The agent: mirrors the caches of the engines on its host and streams them to the servers."""
