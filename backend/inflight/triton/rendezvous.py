"""The private folders in which one server's Python processes find each other's sockets.

Each loaded core model has one. Its name holds the server's process id, which every model knows as its parent's, and
a random key.
"""

import contextlib
import os
import secrets
import stat
import tempfile
from pathlib import Path

_LONGEST_ROOT = 56  # a socket's whole path must fit in 108 bytes


def _prefix(server_pid: int) -> Path:
    root = tempfile.gettempdir()
    return Path(root if len(os.fsencode(root)) <= _LONGEST_ROOT else "/tmp", f"inflight-{server_pid}")


def folder_of(key: int) -> Path:
    return Path(f"{_prefix(os.getppid())}-{key:016x}")


def create_folder(model_name: str) -> int:
    """Makes a folder that only this user can open, and returns its key."""
    key = secrets.randbits(63)
    folder_of(key).mkdir(mode=0o700)
    (folder_of(key) / "model").write_text(model_name, "utf-8")
    return key


def is_private(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    return status.st_uid == os.geteuid() and stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077


def server_folders(server_pid: int) -> list[Path]:
    prefix = _prefix(server_pid)
    return list(filter(is_private, prefix.parent.glob(f"{prefix.name}-*")))


def model_folders(model_name: str) -> list[Path]:
    """The folders of this server's model of that name, newest first. There are two while it is reloaded."""
    found = []
    for folder in server_folders(os.getppid()):
        with contextlib.suppress(OSError):
            if (folder / "model").read_text("utf-8") == model_name:
                found.append(((folder / "model").stat().st_mtime_ns, folder))
    return [folder for _, folder in sorted(found, reverse=True)]
