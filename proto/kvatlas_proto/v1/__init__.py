"""Stubs of the `kvatlas.v1` package. `make proto` regenerates them."""
