"""Finds a model's files, on this machine or on the Hugging Face hub."""

import os
import re
from pathlib import Path

from ctxmem.errors import UsageError

CONFIG = "config.json"

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_TIMEOUT_SECONDS = 10


class ModelFiles:
    def __init__(self, model: str) -> None:
        """`model` is a config.json, its folder, or a name on the hub such as Qwen/Qwen3-32B."""
        path = Path(model)
        self._hub_name = None
        # Unlike Path's methods, these do not raise for a name that is too long.
        if os.path.lexists(model):
            self.config = path / CONFIG if os.path.isdir(model) else path  # noqa: PTH112
        elif _HUB_NAME.fullmatch(model) and ".json" not in path.suffixes:
            if (config := _download(model, CONFIG)) is None:
                raise UsageError(f"{model} is no file or folder, and has no {CONFIG} on the hub")
            self._hub_name, self.config = model, config
        else:
            raise UsageError(
                f"{model}: no such file or folder, and not a hub name like OWNER/MODEL"
            )

    def beside_config(self, name: str) -> Path | None:
        if self._hub_name:
            return _download(self._hub_name, name, required=False)
        # A config that was given another name has left its checkpoint's folder.
        path = self.config.with_name(name)
        return path if self.config.name == CONFIG and path.is_file() else None


def _download(model: str, name: str, required: bool = True) -> Path | None:
    """Returns the file in the hub's local cache, or None if the model has no such file."""
    from huggingface_hub import constants, errors, hf_hub_download  # slow, and seldom needed

    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        return Path(hf_hub_download(model, name, etag_timeout=_TIMEOUT_SECONDS))
    except errors.GatedRepoError:
        raise UsageError(
            f"{model} is gated: accept its terms on the hub, and set HF_TOKEN"
        ) from None
    except errors.RepositoryNotFoundError:
        cause = "the hub has no such model; a private one needs HF_TOKEN"
    except errors.LocalEntryNotFoundError as error:
        if not required:  # offline, with a cache that holds only what the model has
            return None
        cause = _why_not(error.__cause__)
    except errors.EntryNotFoundError:
        return None
    except errors.HFValidationError:
        cause = "the hub allows no such name"
    except Exception as error:  # noqa: BLE001 - its HTTP client differs from release to release
        cause = _why_not(error)
    raise UsageError(f"{model} is no file or folder, and {cause}")


def _why_not(error: BaseException | None) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"the hub answered with HTTP {response.status_code}"
    return f"it cannot be fetched from the hub: {' '.join(str(error or 'offline').split()):.150}"
