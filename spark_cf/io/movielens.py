"""GroupLens's MovieLens data sets: their file names, and a verified, cached download."""

import logging
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Collection
from pathlib import Path

from spark_cf.errors import InputError
from spark_cf.files import Location

# The data sets that can be downloaded by name.
RATING_COUNTS = {
    "ml-100k": 100_000,
    "ml-latest-small": 100_836,
    "ml-1m": 1_000_209,
    "ml-10m": 10_000_054,
    "ml-25m": 25_000_095,
}

_GROUPLENS_URL = "https://files.grouplens.org/datasets/movielens"
_DOWNLOAD_TIMEOUT_SECONDS = 30
_TITLES_FILE_BY_RATINGS_FILE = {
    "u.data": "u.item",
    "ratings.dat": "movies.dat",
    "ratings.csv": "movies.csv",
}


def select_file(file_names: Collection[str], *, select_titles: bool) -> str | None:
    """Return the ratings or titles file, if `file_names` are those of a MovieLens directory."""
    for ratings_file, titles_file in _TITLES_FILE_BY_RATINGS_FILE.items():
        if ratings_file in file_names and titles_file in file_names:
            return titles_file if select_titles else ratings_file
    return None


def get_known_encoding(file: Location) -> str | None:
    """Return "latin-1" for the titles of ml-100k and ml-1m, and otherwise None."""
    # ml-10m's movies.dat is UTF-8. Only ml-1m has users.dat.
    is_ml_1m_titles = file.name == "movies.dat" and (file.parent / "users.dat").exists()
    return "latin-1" if is_ml_1m_titles or file.name == "u.item" else None


def fetch_data_set(name: str) -> Path:
    """Return the cache directory of the data set `name`, downloading it on first use."""
    import pooch  # Imported lazily, to keep start-up fast.

    cache_directory = Path(os.environ.get("SPARK_CF_CACHE") or pooch.os_cache("spark-cf"))
    directory = cache_directory.absolute() / name
    archive_path = directory.with_name(f"{name}.zip")
    try:
        if not directory.is_dir():
            if not archive_path.exists():
                _download_archive(archive_path)
            _extract_archive(archive_path, directory)
    except OSError as error:
        raise InputError(
            f"Could not fetch {name} ({type(error).__name__}: {error}). "
            f"Download {_get_url(archive_path)} and put it at {archive_path}."
        ) from None
    return directory


def _get_url(archive_path: Path) -> str:
    base_url = os.environ.get("SPARK_CF_MOVIELENS_URL", _GROUPLENS_URL)
    return f"{base_url.rstrip('/')}/{archive_path.name}"


def _download_archive(archive_path: Path) -> None:
    import pooch

    url = _get_url(archive_path)
    logging.getLogger("spark_cf").info("Downloading %s", url)
    # `pooch.retrieve` would print to standard error.
    download = pooch.HTTPDownloader(timeout=_DOWNLOAD_TIMEOUT_SECONDS)
    with tempfile.TemporaryDirectory() as temporary_directory:
        checksum_path = Path(temporary_directory, "md5")
        download_path = Path(temporary_directory, "zip")
        download(f"{url}.md5", str(checksum_path), None)
        checksum_match = re.search(r"\b[0-9a-f]{32}\b", checksum_path.read_text("latin-1").lower())
        if checksum_match is None:
            raise OSError(f"{url}.md5 contains no checksum")
        download(url, str(download_path), None)
        if pooch.file_hash(str(download_path), "md5") != checksum_match[0]:
            raise OSError("the download does not match its published checksum")
        archive_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(download_path, archive_path)


def _extract_archive(archive_path: Path, directory: Path) -> None:
    """Extract next to `directory` and rename, so that an interruption leaves no partial copy."""
    with tempfile.TemporaryDirectory(dir=directory.parent) as staging_directory:
        try:
            with zipfile.ZipFile(archive_path) as archive:
                archive.extractall(staging_directory)
        except zipfile.BadZipFile as error:
            raise OSError(f"{archive_path} is damaged: {error}") from None
        # The archive's top-level directory does not always have the data set's name.
        ratings_paths = [
            path
            for file_name in _TITLES_FILE_BY_RATINGS_FILE
            for path in Path(staging_directory).glob(f"*/{file_name}")
        ]
        if not ratings_paths:
            raise OSError(f"{archive_path} contains no ratings file")
        if not directory.exists():
            ratings_paths[0].parent.rename(directory)
