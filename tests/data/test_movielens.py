"""The MovieLens download, against a mirror on loopback."""

import hashlib
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from spark_cf.errors import InputError
from spark_cf.io.movielens import fetch_data_set


@pytest.fixture
def mirror_directory(tmp_path, monkeypatch):
    """The document root of a loopback server that replaces GroupLens."""
    directory = tmp_path / "mirror"
    directory.mkdir()
    with zipfile.ZipFile(directory / "ml-10m.zip", "w") as archive:
        archive.writestr("ml-10M100K/ratings.dat", "1::122::5::838985046\n")
        archive.writestr("ml-10M100K/movies.dat", "122::Boomerang (1992)::Comedy\n")
    checksum = hashlib.md5((directory / "ml-10m.zip").read_bytes()).hexdigest()
    (directory / "ml-10m.zip.md5").write_text(f"MD5 (ml-10m.zip) = {checksum}\n")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("SPARK_CF_MOVIELENS_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("SPARK_CF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield directory
    server.shutdown()
    server.server_close()


def test_data_set_is_downloaded_once_and_cached(read_rows, mirror_directory):
    assert read_rows("ml-10m") == [("1", "122", 5, 838985046)]
    (mirror_directory / "ml-10m.zip").unlink()
    assert (fetch_data_set("ml-10m") / "movies.dat").exists()


def test_checksum_mismatch_raises_and_leaves_cache_empty(mirror_directory, tmp_path):
    (mirror_directory / "ml-10m.zip.md5").write_text("0" * 32 + "  ml-10m.zip\n")
    with pytest.raises(InputError, match="does not match its published checksum"):
        fetch_data_set("ml-10m")
    assert not list(tmp_path.glob("cache/*"))


def test_download_error_names_archive_path_for_manual_install(mirror_directory, tmp_path):
    (mirror_directory / "ml-10m.zip.md5").unlink()
    archive_path = tmp_path / "cache" / "ml-10m.zip"
    with pytest.raises(InputError, match=f"ml-10m.zip and put it at {archive_path}"):
        fetch_data_set("ml-10m")
    archive_path.parent.mkdir(exist_ok=True)
    (mirror_directory / "ml-10m.zip").rename(archive_path)
    assert (fetch_data_set("ml-10m") / "ratings.dat").exists()
