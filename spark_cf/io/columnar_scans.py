"""Scans of Parquet, ORC and Delta that need no Spark."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.io.csv_dialect import SAMPLE_ROWS
from spark_cf.io.csv_parser import FileContent, RawChunk, get_content
from spark_cf.io.input_splits import InputSplit, Scan, create_typed_parser, wrap_read_errors
from spark_cf.io.read_request import ReadRequest
from spark_cf.io.sources import LocatedFile, SourceFile

# The type that replaces one that no role accepts. Parsing fails only if the column gets a role.
UNSUPPORTED_TYPE = pa.binary()

_PARQUET_BATCH_ROWS = 2**18
_INSTANT_TYPE = pa.timestamp("us", "UTC")


def replace_unsupported_type(dtype: pa.DataType, request: ReadRequest) -> pa.DataType:
    """Return `UNSUPPORTED_TYPE` for a nested `dtype`, except a flat list in a catalogue."""
    is_flat_list = pa.types.is_list(dtype) and not pa.types.is_nested(dtype.value_type)
    if pa.types.is_nested(dtype) and not (request.is_catalogue and is_flat_list):
        return UNSUPPORTED_TYPE
    return dtype


def create_parquet_splits(located: LocatedFile, request: ReadRequest) -> list[InputSplit]:
    """Create one split for each row group of a Parquet file."""
    import pyarrow.parquet as pq  # Imported lazily, to keep start-up fast.

    content = get_content(located.location)
    with pq.ParquetFile(content) as parquet_file:
        row_groups = range(parquet_file.num_row_groups)
        # pyarrow 18 fails to iterate over a file with no row groups.
        batches = parquet_file.iter_batches(SAMPLE_ROWS) if row_groups else []
        names = parquet_file.schema_arrow.names
        parser = create_typed_parser(batches, names, located.file, request)
    read_row_group = partial(_read_row_group, content, parser.projection)
    return [
        InputSplit(located.file, parser, partial(read_row_group, index)) for index in row_groups
    ]


def _read_row_group(
    content: FileContent, projection: dict[str, str], row_group: int
) -> Iterator[RawChunk]:
    import pyarrow.parquet as pq

    names = list(projection.values())
    with pq.ParquetFile(content, coerce_int96_timestamp_unit="us") as parquet_file:
        # Spark writes instants as INT96, which pyarrow reads as timestamps with no time zone.
        instant_names = {
            column.name for column in parquet_file.schema if column.physical_type == "INT96"
        }
        batches = parquet_file.iter_batches(
            _PARQUET_BATCH_ROWS, [row_group], names, use_threads=False
        )
        for batch in batches:
            columns = {
                key: batch[name].cast(_INSTANT_TYPE) if name in instant_names else batch[name]
                for key, name in projection.items()
            }
            yield RawChunk(pa.table(columns), [])


def scan_orc_files(files: list[LocatedFile], request: ReadRequest) -> Scan | None:
    """Scan ORC `files` with their merged schema, as Spark does. Each stripe is a split."""
    from pyarrow import orc  # Imported lazily, to keep start-up fast.

    schema = pa.schema([])
    stripes: list[tuple[SourceFile, FileContent, int]] = []
    for location, file in files:
        with wrap_read_errors(file):
            content = get_content(location)
            with pa.input_stream(content, compression=None) as stream:
                orc_file = orc.ORCFile(stream)
                file_schema = pa.schema(
                    (field.name, _convert_orc_type(field.type, request))
                    for field in orc_file.schema
                )
                stripes += [(file, content, index) for index in range(orc_file.nstripes)]
            schema = pa.unify_schemas([schema, file_schema], promote_options="permissive")
    if not stripes:
        return None

    all_columns = {name: name for name in schema.names}
    sample = schema.empty_table()
    for file, content, index in stripes:
        if len(sample) >= SAMPLE_ROWS:
            break
        with wrap_read_errors(file):
            (chunk,) = _read_stripe(content, index, schema, all_columns)
            sample = pa.concat_tables([sample, chunk.table.slice(0, SAMPLE_ROWS)])
    with wrap_read_errors(files[0].file):
        parser = create_typed_parser([sample], schema.names, files[0].file, request)
    splits = [
        InputSplit(file, parser, partial(_read_stripe, content, index, schema, parser.projection))
        for file, content, index in stripes
    ]
    return Scan("orc", splits)


def _convert_orc_type(dtype: pa.DataType, request: ReadRequest) -> pa.DataType:
    if pa.types.is_timestamp(dtype):
        return _INSTANT_TYPE
    return replace_unsupported_type(dtype, request)


def _read_stripe(
    content: FileContent, stripe_index: int, schema: pa.Schema, projection: dict[str, str]
) -> Iterator[RawChunk]:
    from pyarrow import orc

    with pa.input_stream(content, compression=None) as stream:
        orc_file = orc.ORCFile(stream)
        stored_names = [name for name in projection.values() if name in orc_file.schema.names]
        stripe = orc_file.read_stripe(stripe_index, stored_names)
    columns = {}
    for key, name in projection.items():
        dtype = schema.field(name).type
        if name not in stored_names or dtype == UNSUPPORTED_TYPE:
            columns[key] = pa.nulls(len(stripe), dtype)
        elif dtype == _INSTANT_TYPE:
            columns[key] = _convert_to_instants(stripe[name])
        else:
            columns[key] = stripe[name].cast(dtype)
    yield RawChunk(pa.table(columns), [])


def _convert_to_instants(timestamps: pa.Array) -> pa.Array:
    """Interpret ORC `timestamps` with no time zone in the system's zone, as Spark's JVM does."""
    instants = timestamps.cast(_INSTANT_TYPE, safe=False)
    if timestamps.type.tz:
        return instants
    # UTC offsets change only at multiples of 15 minutes, so one lookup serves each interval.
    intervals = pc.floor_temporal(instants, 15, "minute").cast(pa.timestamp("us"))
    encoded = pc.dictionary_encode(intervals)
    offsets = pa.array(
        map(_get_system_utc_offset, encoded.dictionary.to_pylist()), pa.duration("s")
    )
    return pc.subtract(instants, offsets.take(encoded.indices))


def _get_system_utc_offset(local_time: datetime) -> int:
    return round(local_time.replace(tzinfo=UTC).timestamp() - local_time.timestamp())


def scan_delta_table(table: SourceFile, request: ReadRequest) -> Scan:
    """Scan the `table_version` of a Delta `table` as one split."""
    import deltalake  # Imported lazily, to keep start-up fast.

    try:
        delta_table = deltalake.DeltaTable(table.name, table.table_version)
        batches = pa.RecordBatchReader.from_stream(delta_table.scan())
        unpartitioned = replace(table, partition_values={})
        parser = create_typed_parser(batches, batches.schema.names, unpartitioned, request)
    except deltalake.exceptions.DeltaError as error:
        raise OSError(error) from None
    read = partial(_read_delta_version, table.name, delta_table.version(), parser.projection)
    return Scan("table", [InputSplit(table, parser, read)])


def _read_delta_version(path: str, version: int, projection: dict[str, str]) -> Iterator[RawChunk]:
    import deltalake

    stream = deltalake.DeltaTable(path, version).scan(list(projection.values()))
    for batch in pa.RecordBatchReader.from_stream(stream):
        yield RawChunk(pa.table({key: batch[name] for key, name in projection.items()}), [])
