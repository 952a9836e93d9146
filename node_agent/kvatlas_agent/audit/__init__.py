"""`kvatlas audit`: what routing and larger caches would save, from the engines' events alone."""
