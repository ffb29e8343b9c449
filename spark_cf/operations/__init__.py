"""The jobs that a scheduler runs on a store. They run on any backend, and import no PySpark."""
