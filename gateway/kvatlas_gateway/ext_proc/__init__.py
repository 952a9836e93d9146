"""The endpoint picker: it tells Envoy, over `ext_proc`, where to send each request."""
