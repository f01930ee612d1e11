"""Pretrained encoder weights, from the Hugging Face hub or from disk."""

import re
from pathlib import Path

import safetensors.numpy

from mir_jax.errors import InputError, describe_errno, find_system_errno
from mir_jax.models.layers import Params
from mir_jax.models.registry import BACKBONES

_FILE_NAME = "model.safetensors"
_REPOSITORY_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".bin")
# For a repository that holds only a pickle, another that holds the same weights as safetensors.
_SAFETENSORS_MIRRORS = {"microsoft/swin-small-patch4-window7-224": "timm/swin_small_patch4_window7_224.ms_in1k"}
_ALTERNATIVES = "Or give --weights a local file, or --weights none for random weights."


def load_pretrained_params(backbone: str, source: str | None, band_count: int) -> Params:
    """Return the pretrained part of a network's parameters.

    Args:
        backbone: A key of `BACKBONES`.
        source: A safetensors file, a directory that holds `model.safetensors`, a hub repository, "none" for no
            parameters, or None for the backbone's default.
        band_count: The number of input bands, to which the first layer is adapted.
    """
    source = source or BACKBONES[backbone].weights
    if source == "none":
        return {}
    path = _find_weights_file(source)
    path.open("rb").close()  # safetensors would report an unreadable file as missing.
    try:
        state_dict = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is not a safetensors file ({error}). If it is a pickle, which can run code, convert it first. "
            "If it is an incomplete download, delete it and download it again."
        ) from error
    try:
        return {"backbone": BACKBONES[backbone].load_params(state_dict, band_count)}
    except InputError as error:
        raise InputError(
            f"The weights {source} do not fit {backbone}: {error}. Check --backbone and --weights."
        ) from error


def _find_weights_file(source: str) -> Path:
    path = Path(source).expanduser()
    if not path.exists() and path.suffix not in _WEIGHT_SUFFIXES and _REPOSITORY_NAME.fullmatch(source):
        return _fetch_from_hub(source)
    if path.is_dir():
        path /= _FILE_NAME
    if not path.is_file():
        raise InputError(f"The weights {path} do not exist. Give a .safetensors file, a hub id, or none.")
    return path


def _fetch_from_hub(repository: str) -> Path:
    """Return the cached weights of `repository` without using the network, or else download them."""
    import huggingface_hub.errors  # Slow to import.

    mirror = _SAFETENSORS_MIRRORS.get(repository)
    try:
        for name in filter(None, (repository, mirror)):
            cached_path = huggingface_hub.try_to_load_from_cache(name, _FILE_NAME)
            if isinstance(cached_path, str):
                return Path(cached_path)
        return Path(huggingface_hub.hf_hub_download(repository, _FILE_NAME))
    except Exception as error:  # The client raises its own types, its HTTP library's and the operating system's.
        if mirror and isinstance(error, huggingface_hub.errors.RemoteEntryNotFoundError):
            return _fetch_from_hub(mirror)
        raise InputError(
            f"Cannot download the weights {repository} from the Hugging Face hub: "
            f"{_describe_hub_error(repository, error)} {_ALTERNATIVES}"
        ) from error


def _describe_hub_error(repository: str, error: Exception) -> str:
    """Return the cause of a failed download, and its fix."""
    from huggingface_hub import constants, errors

    login = "log in with `hf auth login` or set HF_TOKEN"
    # The client wraps a refused request, like a failed connection, in LocalEntryNotFoundError.
    cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(cause, errors.GatedRepoError):
        return f"the repository is gated. Accept its licence at https://huggingface.co/{repository}, then {login}."
    if isinstance(cause, errors.RepositoryNotFoundError):
        return f"the repository does not exist or is private. Check its name, or {login}."
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return f"the repository has no {_FILE_NAME}. Choose one that has: pickles can run code, and are not loaded."
    if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403):
        return f"access was denied (HTTP {cause.response.status_code}). Accept any licence on its page, and {login}."
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "they are not cached, and HF_HUB_OFFLINE is set. Unset it once."
    if isinstance(cause, OSError) and (code := find_system_errno(cause)):
        return f"cannot write to {constants.HF_HUB_CACHE}: {describe_errno(code)} HF_HOME sets that directory."
    summary = str(cause).partition("\n")[0].rstrip(".") or type(cause).__name__
    return f"{summary}. Check the name and the network."
