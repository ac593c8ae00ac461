"""Identifying and loading pretrained timm encoders. timm and torch take seconds to import, so each function does so."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, resolve_location
from dermprep.pipeline.hashing import compute_digest

DEFAULT_ENCODER = "vit_small_patch14_dinov2.lvd142m"
SMALL_ENCODER = "convnext_atto.d2_in1k"
TRANSFORMER_INPUT_SIZE = 224  # DINOv2's default of 518 costs seven times as much
_HUB_FILENAME = "model.safetensors"
_WEIGHTS_REMEDY = "Pass its .safetensors file as `weights=`."


@dataclass(frozen=True)
class EncoderSpec:
    """An encoder and the exact weights to load into it."""

    name: str  # of a timm model
    weights: str  # the path of a safetensors file, which every worker must be able to read
    digest: str  # of that file

    @classmethod
    def from_name(cls, name: str | None = None, weights: StrPath | None = None) -> EncoderSpec:
        """Without `weights`, those that timm publishes for `name` are downloaded, once."""
        name = name or DEFAULT_ENCODER
        if name.endswith(".safetensors") or ":" in name or "/" in name:
            raise DermprepError(f"`encoder={name!r}` must be the name of a timm model. Pass a file as `weights=`.")
        path = resolve_location(weights) if weights else download_weights(name)
        check_safetensors_path(path)
        return cls(name, path, compute_digest(Path(path).read_bytes()))


def create_timm_model(name: str, weights: str | None, transformer_size: int, remedy: str = "", **options: Any) -> Any:
    """Create the timm model `name`.

    Parameters
    ----------
    weights
        The path of a safetensors file, "" to download timm's weights, or None for random initialization.
    transformer_size
        The input size of a vision transformer's position embeddings. They are resampled for other sizes.
    remedy
        Appended to the error message if the weights cannot be loaded.
    **options
        Passed to `timm.create_model`.
    """
    import timm

    if weights:
        options["pretrained_cfg_overlay"] = {"file": weights}
    if is_transformer(name):
        options |= {"img_size": transformer_size, "dynamic_img_size": True}
    try:
        return timm.create_model(name, weights is not None, **options)
    except Exception as error:
        problem = f"{weights} does not hold" if weights else "Cannot download"
        message = f"{problem} the weights of {name} ({_summarize_error(error)}). {remedy}"
        raise DermprepError(message.rstrip()) from error


def get_pretrained_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for `name`, which has its input size, normalization and repository."""
    import timm

    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise DermprepError(f"timm has no weights for `encoder={name!r}`. Check the tag after the dot.") from error


def is_transformer(name: str) -> bool:
    """Return whether the timm model `name` is a plain vision transformer."""
    import timm

    return timm.models.is_model_in_modules(name, ["vision_transformer"])


def select_block_indices(block_count: int, quarter_count: int = 4) -> list[int]:
    """Return the index of the last block in each of a transformer's first `quarter_count` quarters."""
    return sorted({max(block_count * quarter // 4 - 1, 0) for quarter in range(1, quarter_count + 1)})


def check_safetensors_path(path: str) -> None:
    """Raise unless `path` is an existing safetensors file."""
    if not (path.endswith(".safetensors") and Path(path).is_file()):
        raise DermprepError(f"`weights={path!r}` is not a .safetensors file. Other formats can run code.")


def get_weights_url(name: str) -> str:
    """Return the address of the weights that timm publishes for `name`, or "" if it has none."""
    repository = _get_repository(name)
    return f"https://huggingface.co/{repository}/resolve/main/{_HUB_FILENAME}" if repository else ""


def download_weights(name: str) -> str:
    """Return the path of the weights of `name` in the Hugging Face cache. A cached file needs no request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository = _get_repository(name)
    if not repository:
        raise DermprepError(f"timm publishes no weights for `encoder={name!r}`. Check the name. {_WEIGHTS_REMEDY}")
    # A cached file is never refreshed: newer weights would invalidate every stored embedding.
    if isinstance(cached_path := try_to_load_from_cache(repository, _HUB_FILENAME), str):
        return cached_path
    try:
        return hf_hub_download(repository, _HUB_FILENAME)
    except Exception as error:
        raise DermprepError(
            f"Cannot download the weights of {name} ({_summarize_error(error)}). "
            f"Fetch {get_weights_url(name)} on another machine, and pass that file as `weights=`."
        ) from error


def _get_repository(name: str) -> str | None:
    return f"timm/{name}" if "." in name else get_pretrained_config(name).hf_hub_id  # timm has the default tag


def _summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
