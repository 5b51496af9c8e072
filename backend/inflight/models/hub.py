"""Downloads from the Hugging Face hub, with progress in the log."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError
from tqdm import tqdm

from inflight.errors import CheckpointError

logger = logging.getLogger(__name__)


class _Silent(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("name", None)
        super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False, "mininterval": 2, "miniters": 1})


class _Logged(_Silent):
    """A bar would be lost in a server's log, so progress is a line every few seconds."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if self.n and self.total:
            logger.info("%s: %.0f%% of %.0f MB", self.desc, 100 * self.n / self.total, self.total / 1e6)


class HubModel:
    """One revision of a model. Without a network, what the cache holds of it."""

    def __init__(self, name: str, first_files: list[str]) -> None:
        self.name = name
        with self._explained():
            self.folder = Path(hub.snapshot_download(name, allow_patterns=first_files, tqdm_class=_Silent))

    @cached_property
    def files(self) -> list[str]:
        with self._explained():
            return [file.rfilename for file in hub.model_info(self.name, revision=self.folder.name).siblings or []]

    def fetch(self, file: str) -> None:
        logger.info("Downloading %s of %s", file, self.name)
        with self._explained():
            hub.hf_hub_download(self.name, file, revision=self.folder.name, tqdm_class=_Logged)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except GatedRepoError:
            raise CheckpointError(
                f"{self.name} is gated. Accept its terms on the hub, then set HF_TOKEN or run `hf auth login`."
            ) from None
        except RepositoryNotFoundError:
            raise CheckpointError(
                f"{self.name} is neither a folder nor a model on the hub. For a private model, set HF_TOKEN."
            ) from None
        except LocalEntryNotFoundError as error:
            raise CheckpointError(
                f"{self.name} is neither a folder nor in the download cache, and the hub does not offer it: {error}"
            ) from None
        except Exception as error:  # The hub's HTTP library, and so its errors, change with its version.
            raise CheckpointError(f"{self.name} is not a folder, and its download failed: {error}") from error
