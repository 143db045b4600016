"""Downloads from the Hugging Face Hub, and translates its exceptions into `UserError`."""

import contextlib
import functools
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import httpx, tqdm

from jaxdistill.utils.errors import UserError

_LOGIN_ADVICE = "sign in with `hf auth login` or HF_TOKEN"

# Users set a huge value to disable this timeout, but httpcore2 overflows above 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)


class Download(NamedTuple):
    repo_id: str
    path: Path  # the destination in the cache
    byte_count: int  # remaining to download


def resolve_revision(repo_type: str, repo_id: str, revision: str | None) -> str:
    """Return the commit of a branch or tag. If the Hub is unreachable, return the cached one."""
    is_offline = huggingface_hub.is_offline_mode()  # passing this suppresses a warning
    with _translate_errors(repo_id, revision):
        return huggingface_hub.resolve_revision(
            repo_id, repo_type=repo_type, revision=revision, local_files_only=is_offline
        ).resolved


def download_model_files(repo_id: str, commit: str, patterns: list[str]) -> Path:
    """Return the model's snapshot directory in the cache."""
    download = functools.partial(
        huggingface_hub.snapshot_download, repo_id, revision=commit, allow_patterns=patterns
    )
    # An online call draws progress bars even if nothing is missing. An offline call can detect an
    # incomplete cache only if the file listing is cached.
    if _get_cached_listing(repo_id, commit) is not None:
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            return Path(download(local_files_only=True))
    with _translate_errors(repo_id, commit):
        return Path(download(local_files_only=False))


def download_data(repo_id: str, commit: str, file: str) -> str:
    """Return the path of a dataset's file in the cache."""
    with _translate_errors(repo_id, commit):
        return huggingface_hub.hf_hub_download(repo_id, file, repo_type="dataset", revision=commit)


def _get_cached_listing(repo_id: str, commit: str) -> list[huggingface_hub.RepoFile] | None:
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        return huggingface_hub.get_cached_repo_tree(repo_id, revision=commit)
    return None


def list_repository_files(repo_id: str, commit: str) -> list[str] | None:
    """Return all of a model's file names, or None if no download has cached its listing."""
    files = _get_cached_listing(repo_id, commit)
    return None if files is None else [file.path for file in files]


def list_downloads(
    repo_id: str, commit: str, snapshot: Path, names: Collection[str]
) -> list[Download]:
    """List the files among `names` that the directory `snapshot` lacks, without a request."""
    files = _get_cached_listing(repo_id, commit) or []
    missing = [file for file in files if file.path in names and not (snapshot / file.path).exists()]
    # Another process that shares the cache may have downloaded a part already.
    partial_bytes = 0
    for blob in snapshot.parent.parent.glob("blobs/*.incomplete"):
        with contextlib.suppress(FileNotFoundError):
            partial_bytes += blob.stat().st_blocks * 512
    downloads = []
    for file in missing:
        downloads.append(Download(repo_id, snapshot / file.path, max(file.size - partial_bytes, 0)))
        partial_bytes = max(partial_bytes - file.size, 0)
    return downloads


def describe_downloads(downloads: Iterable[Download]) -> tuple[str, bool]:
    """Return a sentence on the disk space that `downloads` need, and whether it is available."""
    distinct = {download.path: download for download in downloads}.values()
    cache = Path(constants.HF_HUB_CACHE)
    free_bytes = shutil.disk_usage(cache).free
    required_bytes = sum(download.byte_count for download in distinct)
    names = " and ".join(dict.fromkeys(download.repo_id for download in distinct))
    text = (
        f"{tqdm.format_sizeof(required_bytes, 'B')} to download on each host for {names}; "
        f"{tqdm.format_sizeof(free_bytes, 'B')} is free in {cache}"
    )
    if required_bytes <= free_bytes:
        return text, True
    return f"{text}, which is NOT enough. Set HF_HUB_CACHE to a directory on a larger disk", False


def check_disk_space(downloads: Collection[Download]) -> None:
    if downloads:
        text, fits = describe_downloads(downloads)
        if not fits:
            raise UserError(text)


def list_tensors(repo_id: str, commit: str, file: str) -> list[str] | None:
    """Request only the header of a safetensors file. Return None if the request fails."""
    with contextlib.suppress(OSError, httpx.HTTPError, errors.SafetensorsParsingError):
        header = huggingface_hub.parse_safetensors_file_metadata(repo_id, file, revision=commit)
        return list(header.tensors)
    return None


def describe_hub_error(subject: str) -> str:
    if huggingface_hub.is_offline_mode():
        return f"{subject} is not in the cache, and HF_HUB_OFFLINE is set: run once without it"
    return f"{subject} is not in the cache, and the Hub cannot be reached: check the network"


@contextlib.contextmanager
def _translate_errors(repo_id: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise UserError(f"{repo_id} does not exist (relative to {Path.cwd()})") from error
    except errors.GatedRepoError as error:
        message = f"{repo_id} is gated: accept its terms on its Hub page, and {_LOGIN_ADVICE}"
        raise UserError(message) from error
    except errors.RepositoryNotFoundError as error:
        message = f"{repo_id} does not exist, locally or on the Hub"
        raise UserError(f"{message}. If it is private, {_LOGIN_ADVICE}") from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{repo_id} has no branch, tag or commit {revision!r}") from error
    except errors.RevisionResolutionError as error:
        subject = f"its revision {revision!r}" if revision else "it"
        raise UserError(f"{repo_id} does not exist here; {describe_hub_error(subject)}") from error
    except errors.LocalEntryNotFoundError as error:
        raise UserError(describe_hub_error(f"part of {repo_id}")) from error
    except (OSError, httpx.HTTPError, errors.XetDownloadError) as error:
        raise UserError(f"cannot download {repo_id}: {' '.join(str(error).split())}") from error
