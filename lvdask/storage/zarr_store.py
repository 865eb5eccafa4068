"""Lazy reads of a saved result that another save may replace."""

from pathlib import Path
from typing import Any

from zarr.storage import LocalStore

from lvdask.core.errors import InputError


class ChangeDetectingStore(LocalStore):
    """A local Zarr store whose reads raise once its directory has been replaced or removed."""

    def __init__(self, root: Path, *, read_only: bool = True) -> None:
        super().__init__(root, read_only=read_only)
        self._opened_mtime = self._get_header_mtime()

    def _get_header_mtime(self) -> int | None:
        header_path = self.root / ".zattrs"
        return header_path.stat().st_mtime_ns if header_path.exists() else None

    async def get(self, *args: Any, **kwargs: Any) -> Any:
        """Read one file of the store."""
        content = await super().get(*args, **kwargs)
        if self._get_header_mtime() != self._opened_mtime:
            raise InputError(f"{self.root} was replaced or removed after lv.load: load it again")
        return content
