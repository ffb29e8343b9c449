"""The pass that validates every row of a source."""

import math
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.events.column_names import SOURCE_INDEX_COLUMN
from spark_cf.io.distributed_reader import DistributedReader
from spark_cf.io.input_splits import InputSplit, Scan, parse_splits
from spark_cf.io.parse_statistics import ParseStatistics
from spark_cf.io.read_request import ID_ROLES
from spark_cf.io.source_rows import ArrowSourceRows, SourceRows

# This few rows are embedded in a DataFrame's query plan, which then needs no Python task.
_MAX_INLINE_ROWS = 50_000
# With more distinct users or items, training is likely to be partitioned across executors.
_MAX_DRIVER_IDS = 1_200_000
_FILE_BYTES_PER_ROW = 32
_ARROW_BYTES_PER_ROW = 64
_MAX_THREADS = 8


class ValidatedScan:
    """Validates all rows of some scans on construction, and provides the valid ones.

    Without a `DistributedReader`, this process parses and keeps all rows. With one, the driver
    parses small inputs and keeps their rows if they fit, and tasks parse the other inputs.

    Attributes:
        statistics: The row counts, errors and column types of all scans.
    """

    def __init__(
        self,
        reader: DistributedReader | None,
        scans: list[Scan],
        day_first: bool,
        keep_on_driver: bool,
    ) -> None:
        self._reader = reader
        self._scans = scans
        self._day_first = day_first
        self._row_budget = math.inf  # Negative once the rows do not fit on the driver.
        task_scans: list[Scan] = []
        if reader and _needs_tasks(reader, scans):
            self._row_budget = -1
            task_scans = list(filter(reader.can_run_in_tasks, scans))
        elif reader:
            self._row_budget = reader.max_driver_rows if keep_on_driver else _MAX_INLINE_ROWS

        self.statistics = ParseStatistics()
        self._tables: list[pa.Table] = []
        driver_splits = [split for scan in scans if scan not in task_scans for split in scan.splits]
        with ThreadPoolExecutor(min(_MAX_THREADS, pa.cpu_count())) as executor:
            for statistics, tables in executor.map(self._validate_split, driver_splits):
                self.statistics += statistics
                self._tables += tables
        if reader:
            for scan in task_scans:
                self.statistics += reader.validate_in_tasks(scan, day_first)

    def _validate_split(self, split: InputSplit) -> tuple[ParseStatistics, list[pa.Table]]:
        split_statistics = ParseStatistics()
        tables = []
        for table, statistics in parse_splits([split], self._day_first):
            split_statistics += statistics
            self._row_budget -= max(len(table), table.nbytes / _ARROW_BYTES_PER_ROW)
            if self._row_budget >= 0:
                tables.append(table)
        return split_statistics, tables

    def get_rows(self, roles: tuple[str, ...], with_source_index: bool) -> SourceRows:
        """Return the columns `roles` of the valid rows, and optionally `SOURCE_INDEX_COLUMN`.

        Rows that were not kept on the driver are parsed again each time they are used.
        """
        types = {role: self.statistics.get_column_type(role) for role in roles}
        if with_source_index:
            types[SOURCE_INDEX_COLUMN] = pa.int32()
        schema = pa.schema(types)
        tables = [table.select(schema.names).cast(schema) for table in self._tables]
        driver_table = pa.concat_tables([schema.empty_table(), *tables])

        if self._reader and (self._row_budget < 0 or _has_too_many_ids(driver_table)):
            return self._reader.read_rows(self._scans, schema, self._day_first)
        return ArrowSourceRows(driver_table)


def _needs_tasks(reader: DistributedReader, scans: list[Scan]) -> bool:
    if any(scan.dataframe is not None for scan in scans):
        return True
    return sum(scan.byte_count for scan in scans) > reader.max_driver_rows * _FILE_BYTES_PER_ROW


def _has_too_many_ids(table: pa.Table) -> bool:
    if len(table) <= _MAX_DRIVER_IDS:
        return False
    sample = table.slice(0, 2 * _MAX_DRIVER_IDS)
    id_columns = (sample[role] for role in ID_ROLES if role in table.column_names)
    return any(pc.count_distinct(ids).as_py() > _MAX_DRIVER_IDS for ids in id_columns)
