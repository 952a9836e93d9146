"""Simulated engines, trace replay, baseline policies and the fleet planner."""
