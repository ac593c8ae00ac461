"""Resumable download of the ISIC archives. A file gets its final name only once it is complete and verified.

This uses `requests` directly, because fsspec's HTTP ``get_file`` truncates its target, and so cannot resume 25 GB.
"""

import os
import re
import time
import zipfile
from itertools import chain
from pathlib import Path

from dermprep.pipeline.datasets.registry import LAYOUTS, DownloadSpec
from dermprep.pipeline.datasets.source import check_dataset_name
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import Directory, StrPath, check_output_directory
from dermprep.pipeline.locking import hold_lock
from dermprep.pipeline.progress import SILENT, Progress, logger
from dermprep.pipeline.source_files import is_web_page

ISIC_URL = "https://isic-archive.s3.amazonaws.com/challenges"
MAX_FAILED_ATTEMPTS = 5  # consecutive, with no new bytes received
REQUEST_TIMEOUT_SECONDS = 60


def download_dataset(
    dataset: str, out: StrPath | None = None, url: str = ISIC_URL, progress: Progress = SILENT
) -> Path:
    """Download the missing files of `dataset` from ``<url>/<year>/`` into the directory `out`, and return it."""
    check_dataset_name(dataset)
    spec = _get_download_spec(dataset)
    if spec is None:
        raise DermprepError(f"dermprep does not download {dataset}. {format_download_hint(dataset)}")
    directory = Path(out or f"data/{dataset}")
    check_output_directory(directory)
    logger.info(f"License: {spec.license}. Cite its authors as challenge.isic-archive.com/data asks.")
    busy_message = f"Another download into {directory} is running. Wait for it."
    with hold_lock(Directory(directory), ".download.lock", busy_message):
        for name, md5 in spec.files.items():
            if (directory / name).exists():
                _check_not_web_page(directory / name)
                logger.info("Already downloaded: %s", name)
            else:
                _download_file(f"{url.rstrip('/')}/{spec.year}/{name}", directory / name, md5, progress)
    return directory


def is_downloadable(dataset: str) -> bool:
    return _get_download_spec(dataset) is not None


def format_download_hint(dataset: str) -> str:
    """Return instructions for obtaining `dataset`."""
    if spec := _get_download_spec(dataset):
        details = f"about {spec.gigabytes} GB, under {spec.license}"
        return f"Download its {len(spec.files)} files ({details}) with: prep download {dataset}"
    if layout := LAYOUTS.get(dataset):
        return f"It comes under its owners' terms. {layout.access_instructions}, and put it into data/{dataset}."
    return "Pass your images as `source=`: a directory, a zip or a CSV manifest."


def _get_download_spec(dataset: str) -> DownloadSpec | None:
    return LAYOUTS[dataset].download if dataset in LAYOUTS else None


def _check_not_web_page(path: Path) -> None:
    with path.open("rb") as file:
        if is_web_page(file.read(512)):
            raise DermprepError(f"{path} is an HTML page instead of the file. Delete it, and run this again.")


def _download_file(url: str, path: Path, md5: str, progress: Progress) -> None:
    """Download `url` to `path`, resuming the partial file of an earlier attempt."""
    partial_path = path.with_name(f".{path.name}.part")
    is_resumed = partial_path.exists()
    _download_with_retries(url, partial_path, path.name, progress)
    if error := _find_content_error(partial_path, path.suffix, md5):
        partial_path.unlink()
        if is_resumed:  # the partial file may have been corrupt
            return _download_file(url, path, md5, progress)
        raise DermprepError(f"{url} {error}, so it was deleted. Try again later, or pass a mirror as `url=`.")
    partial_path.replace(path)


def _download_with_retries(url: str, partial_path: Path, description: str, progress: Progress) -> None:
    import requests

    failure_count = max_size = 0
    while True:
        try:
            return _download_remainder(url, partial_path, description, progress)
        except requests.RequestException as error:
            size = _get_file_size(partial_path)
            failure_count = 0 if size > max_size else failure_count + 1
            max_size = max(size, max_size)
            is_client_error = error.response is not None and error.response.status_code < 500
            if failure_count == MAX_FAILED_ATTEMPTS or is_client_error:
                raise DermprepError(f"Cannot download {url}: {error}. The same command resumes.") from error
            time.sleep(0.1 * (2**failure_count - 1))
        finally:
            progress.finish()


def _download_remainder(url: str, partial_path: Path, description: str, progress: Progress) -> None:
    import requests

    offset = _get_file_size(partial_path)
    headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={offset}-"} if offset else {})}
    with requests.get(url, headers=headers, stream=True, timeout=REQUEST_TIMEOUT_SECONDS) as response:
        if response.status_code == 416 and offset:  # the file is complete, or else its verification will fail
            return
        response.raise_for_status()
        chunks = response.iter_content(1 << 14)
        first_chunk = next(chunks, b"")
        if response.status_code == 200 and is_web_page(first_chunk):
            raise DermprepError(
                f"{url} responds with an HTML page instead of the file, which may have moved or need a login. "
                "Pass its new address as `url=`."
            )
        match = re.match(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        start, total = (int(match[1]), int(match[2])) if match else (0, int(response.headers.get("Content-Length", 0)))
        progress.start(description, total, "bytes")
        progress.advance(start)
        with partial_path.open("ab") as file:
            file.truncate(min(start, offset))  # a server that ignores Range sends the whole file
            for chunk in chain([first_chunk], chunks):
                progress.advance(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())
    if partial_path.stat().st_size < total:
        raise requests.ConnectionError("the connection closed early")


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _find_content_error(path: Path, suffix: str, md5: str) -> str:
    """Return why the file at `path` is invalid, or "". Without an `md5`, it is checked as the format `suffix`."""
    import hashlib

    with path.open("rb") as file:
        if md5:
            actual = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
            return "" if actual == md5 else f"has the checksum {actual} instead of {md5}"
        if suffix == ".csv":
            return "" if b"ISIC_" in file.read(4096) else "is not a table of diagnoses"
        try:
            return "is a corrupt zip" if zipfile.ZipFile(file).testzip() else ""
        except Exception:  # each compression method raises its own exception types
            return "is not a complete zip"
