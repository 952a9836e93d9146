"""The gateway: an HTTP server that sends each request to an engine itself."""
