"""From a request's body to its token ids. `kvatlas.text` exports the public part."""
