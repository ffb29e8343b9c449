"""The event log: ingestion of rows, deduplication, aggregation into interactions, and deletions."""
