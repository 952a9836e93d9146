"""The way from a request's body to its placement and reports. Start at `pipeline.py`."""
