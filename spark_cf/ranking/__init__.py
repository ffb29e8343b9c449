"""Predictions and top-k lists from a model.

Batch jobs and `Recommender` share one pipeline. `RankerConfig` creates a `Ranker` over candidate
rows, and `Ranker.rank(QueryBatch, k, ItemFilters)` ranks them for queries whose histories are in a
`UserHistoryIndex`. A batch job ranks each partition of its queries in a few batches. A served
request is a batch of one.
"""
