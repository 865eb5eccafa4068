"""Uniform access to the bytes of a file: local or remote, plain or compressed."""

import contextlib
import dataclasses
import functools
import importlib
import io
import os
import shutil
import tempfile
import threading
import uuid
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, Self

import fsspec
from dask.tokenize import tokenize

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": "zstd"}
_MAX_CACHED_COPIES = 16
_BUFFER_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class Source:
    """A picklable reference to a file, or to a compressed stream or archive member in it.

    Compressed streams are not seekable. Each process therefore decompresses one into a temporary
    file on first use, and reads all chunks and frames from that copy.
    """

    path: str
    fingerprint: str
    compression: str | None = None
    start: int = 0
    """The byte offset of the compressed stream."""
    member: str | None = None
    """The entry of a zip archive."""
    encoding: str | None = None
    """If set, the text is transcoded from this encoding to UTF-8 with LF line endings."""

    @classmethod
    def from_path(cls, path: str) -> Self:
        """Return a source for the current state of `path`; the suffix gives the compression."""
        return cls(
            path, compute_fingerprint(path), _COMPRESSIONS.get(PurePosixPath(path).suffix.lower())
        )

    @property
    def name(self) -> str:
        """The file's name, without the suffix of its compression."""
        return get_uncompressed_name(self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Yield the decompressed bytes as a seekable file."""
        if "://" in self.path and not self._needs_decoding:
            with fsspec.open(self.path) as file:
                yield file
        else:
            with self.open_local_path() as path, Path(path).open("rb") as file:
                yield file

    @contextlib.contextmanager
    def open_local_path(self) -> Iterator[str]:
        """Yield a local path of the decompressed bytes, for libraries that require a path."""
        if "://" not in self.path and not self._needs_decoding:
            yield self.path
        else:
            copy = _get_copy(self)  # the file is deleted with its last reference
            yield copy.get_path()

    def get_size(self) -> int:
        """Return the decompressed size in bytes."""
        with self.open() as file:
            return file.seek(0, os.SEEK_END)

    def read_head(self, byte_count: int) -> bytes:
        """Return the first `byte_count` bytes, without decompressing the rest."""
        with self.open_stream() as file:
            return file.read(byte_count)

    @contextlib.contextmanager
    def open_stream(self) -> Iterator[IO[bytes]]:
        """Yield the decompressed bytes as a sequential stream."""
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(fsspec.open(self.path))
            file.seek(self.start)
            if self.compression == "zstd":
                import pyarrow as pa

                file = stack.enter_context(pa.CompressedInputStream(file, "zstd"))
            elif self.compression:
                file = stack.enter_context(importlib.import_module(self.compression).open(file))
            if self.member:
                file = stack.enter_context(zipfile.ZipFile(file).open(self.member))
            yield file

    @property
    def _needs_decoding(self) -> bool:
        return bool(self.compression or self.member or self.encoding)


def get_uncompressed_name(path: str) -> str:
    """Return the name of a file, without the suffix of a compression."""
    name = PurePosixPath(path)
    return name.stem if name.suffix.lower() in _COMPRESSIONS else name.name


def compute_fingerprint(path: str) -> str:
    """Return a hash of the names, sizes and modification times of a file or directory."""
    if "://" in path:
        filesystem, inner_path = fsspec.core.url_to_fs(path)
        # Listing a remote store can take longer than the job, so it never counts as unchanged.
        return (
            tokenize(path, filesystem.ukey(inner_path))
            if filesystem.isfile(inner_path)
            else uuid.uuid4().hex
        )
    file_paths = (f"{directory}/{name}" for directory, _, names in os.walk(path) for name in names)
    stats = ((name, os.stat(name)) for name in sorted(file_paths) or [path])  # noqa: PTH116
    return tokenize(repr([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]))


class _TemporaryCopy:
    """A private temporary file, deleted on garbage collection or at process exit."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._is_written = False
        descriptor, self._path = tempfile.mkstemp(PurePosixPath(source.name).suffix, "lvdask-")
        os.close(descriptor)
        weakref.finalize(self, Path(self._path).unlink, missing_ok=True)

    def get_path(self) -> str:
        """Return the path of the copy, writing it on the first call."""
        with self._lock:
            if not self._is_written:
                with self._source.open_stream() as stream, Path(self._path).open("wb") as target:
                    self._copy_stream(stream, target)
                self._is_written = True
        return self._path

    def _copy_stream(self, stream: Any, target: IO[bytes]) -> None:
        if self._source.encoding is None:
            shutil.copyfileobj(stream, target, _BUFFER_BYTES)
            return
        with io.TextIOWrapper(stream, self._source.encoding) as text:
            while block := text.read(_BUFFER_BYTES):
                target.write(block.encode())


_copy_cache = functools.lru_cache(_MAX_CACHED_COPIES)(_TemporaryCopy)
_copy_cache_lock = threading.Lock()


def _get_copy(source: Source) -> _TemporaryCopy:
    with _copy_cache_lock:
        return _copy_cache(source)
