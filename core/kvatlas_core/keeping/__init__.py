"""Keeps the prefixes that applications mark with a lifetime, as far as that pays."""
