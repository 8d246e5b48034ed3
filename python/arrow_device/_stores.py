"""The filesystems of pyarrow and fsspec, as stores that the native loader reads ranges from."""

import importlib
import os
import pickle
import sys
from collections import deque
from typing import Any
from urllib.parse import unquote, urlsplit

# What fsspec's filesystems call the facts that change with a file.
_VERSIONS = ("ETag", "etag", "generation", "blob_id", "sha", "mtime", "LastModified", "created")
# pyarrow's names for the filesystems that tell an ETag when a file is opened.
_CLOUDS = ("s3", "gcs", "abfs")


def locate(paths: list[str], filesystem: Any) -> tuple[Any, list[str]]:
    """The filesystem of `paths`, or None for this machine's, and the paths in it."""
    if filesystem is not None:
        strip = getattr(filesystem, "_strip_protocol", lambda path: path.split("://", 1)[-1])
        return filesystem, [strip(path) for path in paths]
    urls = [path for path in paths if "://" in path and not os.path.lexists(path)]
    if all(url.startswith("file://") for url in urls):
        return None, [_local(it) if it in urls else os.path.expanduser(it) for it in paths]
    origins = {(parts.scheme, parts.netloc, parts.query) for parts in map(urlsplit, paths)}
    if len(origins) > 1:
        raise ValueError("the paths lie in several places; give one `filesystem` that has them all")
    if urlsplit(urls[0]).scheme not in ("s3", "gs", "gcs", "abfs", "abfss", "hdfs", "viewfs"):
        return locate(paths, _needed("fsspec").url_to_fs(urls[0])[0])
    # Making a filesystem may ask for the bucket's region, so that is done once.
    filesystem, first = _needed("pyarrow.fs").FileSystem.from_uri(urls[0])
    own = [unquote(urlsplit(url).path).rstrip("/") for url in urls]
    return filesystem, [(first.rstrip("/").removesuffix(own[0]) + path) for path in own]


def _local(url: str) -> str:
    from urllib.request import url2pathname

    return url2pathname(url.removeprefix("file://").removeprefix("localhost"))


def _needed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise ImportError(f"this URL needs {library}; install it, or pass `filesystem`") from error


def as_store(filesystem: Any) -> "Store | None":
    if filesystem is None:
        return None
    if hasattr(filesystem, "open_input_file"):
        return _Arrow(filesystem)
    if hasattr(filesystem, "cat_file"):
        return _Fsspec(filesystem)
    raise TypeError(f"`filesystem` is a {type(filesystem).__name__}; give pyarrow's or fsspec's")


class Store:
    """The methods of Rust's `Store`."""

    def __init__(self, filesystem: Any, *, has_connections: bool) -> None:
        self._filesystem, self._has_connections = filesystem, has_connections
        self._by_process = {os.getpid(): filesystem}

    @property
    def filesystem(self) -> Any:
        """A forked child would share its parent's connections, so it makes its own."""
        if self._has_connections and os.getpid() not in self._by_process:
            self._by_process.setdefault(os.getpid(), pickle.loads(pickle.dumps(self._filesystem)))
        return self._by_process.get(os.getpid(), self._filesystem)

    def list(self, path: str) -> list[str]:
        raise NotImplementedError

    def head(self, file: str) -> tuple[int, str]:
        raise NotImplementedError

    def fetch(self, file: str, version: str, start: int, end: int) -> bytes:
        raise NotImplementedError

    def read(self, file: str, version: str, start: int, end: int) -> bytes:
        # Neither library can ask for one version, so that is compared after the bytes have come.
        try:
            return bytes(self.fetch(file, version, start, end))
        finally:
            if self.head(file)[1] != version:
                raise OSError("a file that changed while it was read; resume from a state")

    def for_pyarrow(self) -> Any:
        return self.filesystem


class _Arrow(Store):
    def __init__(self, filesystem: Any) -> None:
        # Unpickling a filesystem does not import this, and without it S3 crashes at the exit.
        importlib.import_module("pyarrow.fs")
        base = filesystem
        while hasattr(base, "base_fs"):
            base = base.base_fs
        super().__init__(filesystem, has_connections=base.type_name in _CLOUDS)
        # Opening is a request of its own, so the files that `head` opened last serve `fetch`.
        self._opened: deque[tuple[object, Any]] = deque(maxlen=64)

    def list(self, path: str) -> list[str]:
        if path and self.filesystem.get_file_info(path).is_file:
            return [path]
        selector = sys.modules["pyarrow.fs"].FileSelector(path, True, recursive=True)
        return [it.path for it in self.filesystem.get_file_info(selector) if it.is_file]

    def head(self, file: str) -> tuple[int, str]:
        if not self._has_connections:
            info = self.filesystem.get_file_info(file)
            if not info.is_file:
                raise FileNotFoundError(file)
            return info.size, f"{info.size} {info.mtime_ns}"
        opened = self.filesystem.open_input_file(file)
        facts = {name.lower(): value for name, value in opened.metadata().items()}
        version = repr((opened.size(), facts.get("etag")))
        self._opened.appendleft(((os.getpid(), file, version), opened))
        return opened.size(), version

    def fetch(self, file: str, version: str, start: int, end: int) -> Any:
        for key, opened in self._opened.copy():
            if key == (os.getpid(), file, version):
                return opened.read_at(end - start, start)
        with self.filesystem.open_input_file(file) as opened:
            return opened.read_at(end - start, start)


class _Fsspec(Store):
    def __init__(self, filesystem: Any) -> None:
        super().__init__(filesystem, has_connections=getattr(filesystem, "async_impl", False))

    def list(self, path: str) -> list[str]:
        self.filesystem.invalidate_cache()
        return list(self.filesystem.find(path))

    def head(self, file: str) -> tuple[int, str]:
        self.filesystem.invalidate_cache(file)
        info = self.filesystem.info(file)
        return info["size"], repr(
            (info["size"], next(filter(None, map(info.get, _VERSIONS)), None))
        )

    def fetch(self, file: str, version: str, start: int, end: int) -> Any:
        return self.filesystem.cat_file(file, start=start, end=end)

    def for_pyarrow(self) -> Any:
        arrow = importlib.import_module("pyarrow.fs")
        return arrow.PyFileSystem(arrow.FSSpecHandler(self.filesystem))
