"""The server: gRPC services, registry, cluster and status page."""
