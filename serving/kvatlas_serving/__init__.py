"""What the server, the agent, the gateway and the picker share: ports, TLS and key files."""
