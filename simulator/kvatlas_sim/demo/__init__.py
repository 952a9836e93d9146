"""`kvatlas demo`: a real server, agents and client around simulated engines."""
