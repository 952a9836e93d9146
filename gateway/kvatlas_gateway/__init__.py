"""An OpenAI-compatible router built on the public client."""
