"""General helpers. Importing this package does not import JAX."""
