"""A version's tables, events and deletions as Parquet, verified whenever they are read."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial, reduce
from itertools import chain
from operator import itemgetter, or_
from typing import Any

import numpy as np
import pyarrow as pa

from spark_cf.engine import parquet
from spark_cf.engine.checksums import (
    combine_checksums,
    compute_matrix_checksum,
    compute_rows_checksum,
)
from spark_cf.engine.columns import (
    Columns,
    column_from_arrow,
    column_to_arrow,
    concat_rows,
    sort_by_key,
    split_by_key_range,
)
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.ids import hash_ids
from spark_cf.engine.keyed_table import KeyedTable, RangePartitioner
from spark_cf.engine.partitioned import LocalPartitioned, Partitioned
from spark_cf.engine.placement import ExecutionPlan
from spark_cf.errors import DamageError
from spark_cf.events.deletions import Deletions
from spark_cf.events.event_log import (
    EventLog,
    gather_by_user,
    merge_chunks,
    to_arrow_tables,
)
from spark_cf.events.ingestion import table_to_events
from spark_cf.events.records import get_batch_indices
from spark_cf.model.catalogue_table import is_text_column
from spark_cf.store import migration
from spark_cf.store.manifest import DataFiles, Manifest
from spark_cf.store.versions import Store


def write_table(store: Store, name: str, table: KeyedTable) -> DataFiles:
    """Write `table` without its keys, which are recomputed from the ids on read."""

    def to_tables(rows: Columns) -> list[pa.Table]:
        columns = sorted(rows.keys() - {"key"})
        return [pa.table({column: column_to_arrow(rows[column]) for column in columns})]

    directory = store.locate_data(name)
    on_driver = table.partitioner.on_driver
    parquet.write_partitions(store.backend, table.partitions, to_tables, directory, on_driver)
    row_count, checksum = measure_table(table)
    return DataFiles(name=name, row_count=row_count, checksum=checksum)


def read_table(store: Store, data_files: DataFiles, partitioner: RangePartitioner) -> KeyedTable:
    directory = store.locate_data(data_files.name)
    is_format_1 = data_files.checksum is None

    def parse_batch(batch: pa.RecordBatch) -> Columns:
        rows = {
            name: batch[name] if is_text_column(name) else column_from_arrow(batch[name])
            for name in set(batch.column_names) - {"id"}
        }
        rows |= {"id": batch["id"], "key": hash_ids(batch["id"])}
        return migration.migrate_rows(rows) if is_format_1 else rows

    def parse_table(table: pa.Table) -> Columns:
        chunks = [parse_batch(batch) for batch in table.to_batches() if len(batch)]
        return sort_by_key(concat_rows(chunks))

    partitions: Partitioned
    if partitioner.on_driver:
        all_rows = sort_by_key(parquet.read_columns(directory, parse_batch))
        partitions = LocalPartitioned(split_by_key_range(all_rows, partitioner.range_bounds))
    else:
        row_chunks = parquet.read_partitions(
            store.backend,
            directory,
            parse_table,
            on_driver=False,
            route_through_driver=False,
            partition_count=partitioner.partition_count,
        )
        partitions = partitioner.repartition(row_chunks)
    keyed_table = partitioner.create_table(partitions)
    verify_data_files(store, [data_files], *measure_table(keyed_table))
    return keyed_table


def write_events(store: Store, name: str, event_log: EventLog, first_batch: int) -> DataFiles:
    """Write the events of the batches from index `first_batch` on, as one segment."""

    def select_batches(events: CooMatrix) -> CooMatrix:
        return events.filter(get_batch_indices(events) >= first_batch).drop_empty_labels()

    def measure_partition(events: CooMatrix) -> tuple[int, int, dict]:
        return len(events), compute_matrix_checksum(events), events.dtypes

    partitions = event_log.records.map(select_batches) if first_batch else event_log.records
    measurements = partitions.map(measure_partition).collect()
    row_counts, checksums, partition_dtypes = zip(*measurements, strict=True)
    row_count = sum(row_counts)
    dtypes = reduce(or_, partition_dtypes)  # every file must have the same columns
    parquet.write_partitions(
        store.backend,
        partitions,
        lambda events: to_arrow_tables(events.with_default_columns(dtypes)),
        store.locate_data(name),
        event_log.plan.can_route_through_driver(row_count),
    )
    return DataFiles(
        name=name,
        row_count=row_count,
        checksum=combine_checksums(checksums),
        batch_count=len(event_log.batch_log.batches),
    )


def read_event_log(
    store: Store, manifest: Manifest, plan: ExecutionPlan, deletions: Deletions
) -> EventLog:
    event_log = EventLog(plan, read_events(store, manifest, plan), manifest.batch_log, deletions)
    return migration.migrate_duplicates(event_log) if manifest.format_version == 2 else event_log


def read_events(store: Store, manifest: Manifest, plan: ExecutionPlan) -> Partitioned[CooMatrix]:
    is_format_1 = manifest.format_version == 1

    def merge_and_measure(chunks: list[CooMatrix]) -> Any:
        row_count = sum(map(len, chunks))
        if is_format_1:
            return migration.migrate_events(migration.keep_latest_records(chunks)), row_count, 0
        # In batch order, so that an id keeps its latest userWeightCol or itemWeightCol.
        chunks.sort(key=lambda chunk: get_batch_indices(chunk)[:1].sum())
        return merge_chunks(chunks), row_count, sum(map(compute_matrix_checksum, chunks))

    event_chunks = _read_segments(store, manifest.events, plan, is_format_1)
    results: Partitioned[Any] = gather_by_user(plan, event_chunks, merge_and_measure)
    row_counts, checksums = zip(*results.map(itemgetter(1, 2)).collect(), strict=True)
    verify_data_files(store, manifest.events, sum(row_counts), combine_checksums(checksums))
    return results.map(itemgetter(0))


def write_deletions(store: Store, name: str, deletions: Deletions) -> DataFiles:
    table = pa.table(deletions.records | {"key": deletions.records["key"].view(np.int64)})
    directory = store.locate_data(name)
    parquet.write_partitions(store.backend, LocalPartitioned([[table]]), iter, directory)
    checksum = compute_deletions_checksum(deletions)
    return DataFiles(name=name, row_count=len(deletions), checksum=checksum)


def read_deletions(store: Store, manifest: Manifest, plan: ExecutionPlan) -> Deletions:
    if manifest.format_version == 1 and manifest.has_unrecorded_deletions and manifest.events[1:]:
        chunks = _read_segments(store, manifest.events[1:], plan, is_format_1=True)
        latest_records = gather_by_user(plan, chunks, migration.keep_latest_records)
        migrate = partial(migration.migrate_deletions, created=manifest.created)
        return latest_records.map(migrate).reduce(or_)
    if manifest.deletions is None:
        return Deletions()
    return read_deletion_table(store, manifest.deletions)


def read_deletion_table(store: Store, data_files: DataFiles) -> Deletions:
    records = parquet.read_columns(
        store.locate_data(data_files.name),
        lambda batch: {name: column_from_arrow(batch[name]) for name in batch.column_names},
    )
    deletions = Deletions(records | {"key": records["key"].view(np.uint64)})
    checksum = compute_deletions_checksum(deletions)
    verify_data_files(store, [data_files], len(deletions), checksum)
    return deletions


def compute_deletions_checksum(deletions: Deletions) -> str:
    return combine_checksums([compute_rows_checksum(deletions.records)])


def _read_segments(
    store: Store, segments: list[DataFiles], plan: ExecutionPlan, is_format_1: bool
) -> Partitioned[Iterable[CooMatrix]]:
    def parse_table(segment_index: int, table: pa.Table) -> CooMatrix:
        if is_format_1:
            names = [migration.COLUMN_NAMES.get(name, name) for name in table.column_names]
            segment_indices = pa.array(np.full(len(table), segment_index, np.int32))
            table = table.rename_columns(names).append_column("source", segment_indices)
        return table_to_events(table)

    row_count = sum(segment.row_count for segment in segments)
    first_segment, *later_segments = (
        parquet.read_partitions(
            store.backend,
            store.locate_data(segment.name),
            partial(parse_table, segment_index),
            on_driver=plan.should_decode_on_driver(row_count),
            route_through_driver=plan.can_route_through_driver(row_count),
            partition_count=plan.users.partition_count,
        )
        for segment_index, segment in enumerate(segments)
    )
    return first_segment.map(chain, *later_segments) if later_segments else first_segment


def measure_table(table: KeyedTable) -> tuple[int, str]:
    """Return the row count and the checksum of `table`."""

    def measure_partition(rows: Columns) -> tuple[int, int]:
        hashed_text = {name: hash_ids(rows[name]) for name in filter(is_text_column, rows)}
        return len(rows["key"]), compute_rows_checksum(rows | hashed_text)

    row_count, checksum = table.sum(measure_partition)
    return row_count, combine_checksums([checksum])


def verify_data_files(
    store: Store, data_files: list[DataFiles], row_count: int, checksum: str
) -> None:
    """Raise DamageError unless `row_count` and `checksum` match the totals of `data_files`."""
    paths = " or ".join(str(store.locate_data(files.name)) for files in data_files)
    expected_row_count = sum(files.row_count for files in data_files)
    if row_count != expected_row_count:
        raise DamageError(
            f"{paths} is damaged: it has {row_count:,} rows, and should have "
            f"{expected_row_count:,}."
        )
    stored_checksums = [files.checksum for files in data_files if files.checksum]
    if stored_checksums and checksum != combine_checksums(stored_checksums):
        raise DamageError(f"{paths} is damaged: its content does not match its checksum.")
