"""Making the catalogue from the installed transformers. Only this package imports it, and torch."""
