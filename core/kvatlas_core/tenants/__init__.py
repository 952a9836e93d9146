"""What each tenant may use of a pool, and what it has used."""
