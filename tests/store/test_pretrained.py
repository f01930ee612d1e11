"""Finding pretrained weights, with a temporary hub cache and a mocked download."""

import errno
import os

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants, errors

from mir_jax import InputError
from mir_jax.models.registry import BACKBONES
from mir_jax.store.pretrained import _find_weights_file, load_pretrained_params

MICROSOFT_SWIN_S = "microsoft/swin-small-patch4-window7-224"
TIMM_SWIN_S = "timm/swin_small_patch4_window7_224.ms_in1k"


def create_http_error(error_type, status_code):
    response = httpx2.Response(status_code, request=httpx2.Request("HEAD", "https://hub.invalid"))
    return error_type(f"{status_code} Client Error", response=response)


def wrap_as_uncached(cause):
    error = errors.LocalEntryNotFoundError("An error happened while trying to locate the file on the Hub")
    error.__cause__ = cause
    return error


@pytest.fixture(autouse=True)
def downloads(tmp_path, monkeypatch):
    """A dict from repository to the path that its download returns, or the exception that it raises."""
    outcomes = {}

    def download(repository, file_name):
        if isinstance(outcomes[repository], Exception):
            raise outcomes[repository]
        return outcomes[repository]

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return outcomes


@pytest.mark.parametrize("source", [BACKBONES["swin-s"].weights, MICROSOFT_SWIN_S, TIMM_SWIN_S])
def test_cached_swin_s_needs_no_network(tmp_path, source):
    directory = tmp_path / f"models--{TIMM_SWIN_S.replace('/', '--')}"
    commit = "a" * 40
    weights_path = directory / "snapshots" / commit / "model.safetensors"
    weights_path.parent.mkdir(parents=True)
    weights_path.touch()
    (directory / "refs").mkdir()
    (directory / "refs/main").write_text(commit)
    assert _find_weights_file(source) == weights_path


def test_pickle_only_repository_uses_mirror(downloads, tmp_path):
    downloads[MICROSOFT_SWIN_S] = create_http_error(errors.RemoteEntryNotFoundError, 404)
    downloads[TIMM_SWIN_S] = tmp_path / "downloaded"
    assert _find_weights_file(MICROSOFT_SWIN_S) == tmp_path / "downloaded"


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (create_http_error(errors.GatedRepoError, 403), "Accept its licence at .*/owner/name, then log in"),
        (create_http_error(errors.RepositoryNotFoundError, 401), "does not exist or is private.*hf auth login"),
        (create_http_error(errors.RemoteEntryNotFoundError, 404), "has no model.safetensors"),
        (wrap_as_uncached(create_http_error(errors.HfHubHTTPError, 403)), "HTTP 403.*hf auth login"),
        (wrap_as_uncached(errors.OfflineModeIsEnabled("Cannot reach the hub")), "not cached.*HF_HUB_OFFLINE"),
        (wrap_as_uncached(httpx2.ConnectError("No route to host")), "No route to host. Check the name and the network"),
        (OSError(errno.EROFS, os.strerror(errno.EROFS)), "Read-only file system.*HF_HOME"),
    ],
)
def test_download_failure_names_cause_and_fix(downloads, error, message):
    downloads["owner/name"] = error
    with pytest.raises(InputError, match=message):
        load_pretrained_params("swin-t", "owner/name", 3)
