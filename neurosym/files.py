"""Reading text as users save it, writing files atomically, and locking them."""

import errno
import gzip
import os
import re
import shutil
import sys
import tempfile
import time
import unicodedata
import uuid
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from neurosym.errors import FormatError

PathLike = str | os.PathLike[str]
SCRATCH_PREFIX = ".neurosym-"
STDOUT, STDERR = 1, 2
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]  # The last has the five bytes that cp1252 lacks.
GZIP_START = b"\x1f\x8b"
_IS_WINDOWS = sys.platform == "win32"  # There, a file that is open can be neither replaced nor removed.
_PAUSES = (0.01, 0.1, 0.4, 1.5)  # seconds, for a reader or a virus scanner to close a file


def read_bytes(path: PathLike) -> bytes:
    """The file's content, unzipped if it is gzipped."""
    content = Path(path).read_bytes()
    try:
        return gzip.decompress(content) if content.startswith(GZIP_START) else content
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FormatError(f"{path}: not a whole gzip file ({error})") from None


def read_text(path: PathLike) -> str:
    """Text as Excel and Notepad save it, with any line ending, and perhaps gzipped."""
    text = read_as_written(path)[0].removeprefix("\N{BYTE ORDER MARK}")
    return unicodedata.normalize("NFC", re.sub("\r\n?", "\n", text))


def read_as_written(path: PathLike) -> tuple[str, str]:
    """The text with its own line endings, and the encoding that writes it back."""
    content = read_bytes(path)
    encoding = encoding_of(content, path)
    if "\0" in (text := content.decode(encoding)):
        raise not_text(path)
    return text, encoding


def encoding_of(content: bytes, source: object) -> str:
    import charset_normalizer

    # With no sample to judge, the first encoding that fits wins. Rules do not look like any language.
    found = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False
    ).best()
    if found is None:
        raise not_text(source)
    return found.encoding


def not_text(source: object) -> FormatError:
    return FormatError(f"{source}: not text in one of UTF-8, UTF-16 or cp1252; save it as UTF-8")


def read_yaml(path: PathLike, as_written: bool = False) -> Any:
    return parse_yaml(read_text(path), path, as_written)


def parse_yaml(text: str, source: PathLike, as_written: bool = False) -> Any:
    """With `as_written`, numbers, dates and truth values stay text, so `no` and `010` can be names."""
    import yaml

    class Loader(yaml.SafeLoader):
        def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
            """PyYAML would keep only the last value of a repeated key."""
            mapping, seen = super().compose_mapping_node(anchor), set[str]()
            for key, _ in mapping.value:
                if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                    if key.value in seen:
                        raise FormatError.at(source, key.start_mark.line + 1, f"{key.value!r} is given twice")
                    seen.add(key.value)
            return mapping

    for kind in ("bool", "int", "float", "timestamp") if as_written else ():
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", lambda _, node: node.value)
    try:
        return yaml.load(text, Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise FormatError(f"{source}: not valid YAML: {error}") from None


def suffix_of(path: PathLike) -> str:
    """The suffix in lower case, and before any `.gz`."""
    return Path(os.fspath(path).lower().removesuffix(".gz")).suffix


def is_open_as(path: PathLike, descriptor: int) -> bool:
    with suppress(OSError):
        if os.path.realpath(path) == f"/dev/fd/{descriptor}":  # On macOS, that is no link to the file.
            return True
        found = os.stat(path)
        return found.st_ino != 0 and os.path.samestat(found, os.fstat(descriptor))  # Windows' devices have 0.
    return False


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` only if the block succeeds.

    A link is followed. A pipe, a device or a standard stream is written to, and not replaced.
    """
    target = Path(path)
    streams = [descriptor for descriptor in (STDOUT, STDERR) if is_open_as(target, descriptor)]
    try:
        if streams or (target.exists() and not target.is_file()):
            with tempfile.TemporaryDirectory(prefix="neurosym-") as folder:
                scratch = Path(folder, target.name or "content")
                yield scratch
                with (
                    open(scratch, "rb") as content,
                    open(os.dup(streams[0]) if streams else target, "wb") as stream,
                ):
                    shutil.copyfileobj(content, stream)
        else:
            with _swapped_in(Path(os.path.realpath(target)), target.suffix) as scratch:
                yield scratch
    except OSError as error:  # It names the scratch file, or none.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


@contextmanager
def _swapped_in(target: Path, suffix: str) -> Iterator[Path]:
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    if not target.parent.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f"{SCRATCH_PREFIX}{uuid.uuid4().hex}{suffix}")
    try:
        yield scratch
        with open(scratch, "r+b") as written:
            os.fsync(written.fileno())  # Some file systems only now find that they are full.
        with suppress(OSError):
            shutil.copymode(target, scratch)
        _replace(scratch, target)
    finally:
        scratch.unlink(missing_ok=True)


def _replace(scratch: Path, target: Path) -> None:
    for pause in _PAUSES if _IS_WINDOWS else ():
        with suppress(PermissionError):
            return os.replace(scratch, target)
        time.sleep(pause)
    os.replace(scratch, target)


def write_file(path: PathLike, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


@contextmanager
def locked(path: Path, seconds: float = 0) -> Iterator[None]:
    """Hold a lock file, which goes afterwards. `TimeoutError` if another process holds it for too long.

    The system frees the lock of a process that is killed.
    """
    import filelock

    def remove() -> None:
        with suppress(OSError):
            path.unlink()

    with ExitStack() as stack:
        if _IS_WINDOWS:
            stack.callback(remove)
        with suppress(NotImplementedError):  # The file system has no locks.
            stack.enter_context(filelock.FileLock(path).acquire(timeout=seconds))
        if not _IS_WINDOWS:  # Once it is free, it may be another process's.
            stack.callback(remove)
        yield
