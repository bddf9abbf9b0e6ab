"""A model's small files, from a folder or the hub, and plain words for what goes wrong there."""

import json
import os
from pathlib import Path
from typing import Any

from kit.support.errors import KitError, UsageError, causes, is_disk_full, one_line

_UNREACHABLE = {
    "ConnectError", "ConnectTimeout", "ConnectionError", "ConnectionRefusedError", "LocalEntryNotFoundError",
    "OfflineModeIsEnabled", "ProxyError", "ReadTimeout", "RemoteProtocolError",
}  # fmt: skip

PROCESSOR_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json",
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
)  # fmt: skip


def model_file(name: str, filename: str, revision: str | None = None) -> Path | None:
    """The file's path, or None when the model exists but has no such file."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UsageError(f"There is no model folder {name}. Give a folder or a hub id such as owner/name.")

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, filename, revision=revision)
        if cached is not None:  # a path, or the cache's record that the file does not exist
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(name, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        is_cached = isinstance(error, errors.LocalEntryNotFoundError) and isinstance(
            try_to_load_from_cache(name, "config.json", revision=revision), str
        )
        if is_cached and filename != "config.json":  # offline, and the cached copy has no such file
            return None
        raise explain(error, "model", name) from error


def model_json(name: str, filename: str, revision: str | None = None) -> dict[str, Any]:
    path = model_file(name, filename, revision)
    try:
        return json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Fix it or download it again.") from None


def explain(error: BaseException, kind: str, name: str) -> KitError:
    """Turn a failure to load a model or a dataset into its cause and its fix."""
    kinds = {type(cause).__name__ for cause in causes(error)}
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes(error)}
    if is_disk_full(error):
        return KitError(f"The disk filled up while fetching {name}. Free some, or point HF_HOME elsewhere.")
    if "GatedRepoError" in kinds or "gated dataset" in str(error):
        page = f"https://huggingface.co/{'datasets/' if kind == 'dataset' else ''}{name}"
        return UsageError(f"The {kind} {name} is gated. Accept its terms at {page}, then: hf auth login")
    if "RevisionNotFoundError" in kinds:
        return UsageError(f"The {kind} {name} has no such revision. Check model.revision.")
    if kinds & {"RepositoryNotFoundError", "DatasetNotFoundError", "HFValidationError"} or statuses & {401, 403, 404}:
        return UsageError(
            f"The hub has no {kind} {name} that you may read. Check the spelling; if it is private, run: hf auth login"
        )
    if kinds & _UNREACHABLE:
        endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
        return KitError(
            f"Cannot reach {endpoint}, and the {kind} {name} is not cached. Check the connection and "
            "HF_HUB_OFFLINE, set HF_ENDPOINT to a mirror, or give a local path."
        )
    return UsageError(f"Could not load the {kind} {name}: {one_line(error)}")
