"""Creating the network that a recipe names: a built-in one, or a custom one from a user's factory function."""

import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from dermprep.model.data.scaling import IMAGENET_MEAN_AND_STD, MeanAndStd
from dermprep.model.devices import to_device
from dermprep.model.networks import NetworkLike
from dermprep.model.networks.encoder_spec import get_pretrained_config
from dermprep.model.networks.unet import PretrainedUNet, UNet, check_encoder_supported
from dermprep.model.recipes import PRETRAINED, UNET, Recipe
from dermprep.pipeline.errors import DermprepError, import_function

NetworkFactory = Callable[..., nn.Module]
_CLASS_COUNT_KEYWORDS = ("classes", "num_classes", "out_channels")  # as smp, torchvision and MONAI name it

# Each takes the `channel_names`, `recipe` and `weights` of `create_network`.
NETWORKS: dict[str, Callable[[Sequence[str], Recipe, str | None], nn.Module]] = {
    UNET: lambda channel_names, recipe, weights: UNet(len(channel_names), recipe.width, recipe.output_count),
    PRETRAINED: PretrainedUNet,
}


def create_network(
    recipe: Recipe, channel_names: Sequence[str], weights: str | None = None, factory: NetworkFactory | None = None
) -> nn.Module:
    """Return a new network for `recipe`.

    Parameters
    ----------
    channel_names
        For each input channel, the stored channel that it belongs to.
    weights
        The encoder's safetensors file, "" to download it, or None for random initialization.
    factory
        Creates the network if the recipe names a custom one.
    """
    if not recipe.has_custom_network:
        return NETWORKS[recipe.network](channel_names, recipe, weights)
    if factory is None:
        raise DermprepError(
            f"The run's network is {recipe.network}, and a run never imports code by itself. "
            f"If you trust that code, add `network={recipe.network!r}`"
        )
    network = _call_factory(factory, len(channel_names), recipe.output_count)
    _check_outputs_logits(network, len(channel_names), recipe.output_count, recipe.input_size)
    return network


def resolve_network_factory(network: NetworkLike) -> NetworkFactory | None:
    """Return the factory that `network` is, or import the one that it names as ``module:function``."""
    factory = import_function(network, "`network=`") if isinstance(network, str) else network
    if isinstance(factory, nn.Module) or not (factory is None or callable(factory)):
        raise DermprepError(f"`network=` takes a function that returns a new network, not a {type(factory).__name__}.")
    return factory


def get_network_name(network: NetworkLike) -> str | None:
    """Return the ``module:function`` under which a run records `network`."""
    if network is None or isinstance(network, str):
        return network
    return f"{network.__module__}:{getattr(network, '__qualname__', type(network).__qualname__)}"


def get_rgb_mean_and_std(recipe: Recipe) -> MeanAndStd:
    """Return the RGB statistics that the recipe's network expects. Many ViTs' differ from ImageNet's."""
    if not recipe.encoder:
        return IMAGENET_MEAN_AND_STD
    check_encoder_supported(recipe.encoder)
    config = get_pretrained_config(recipe.encoder)
    return config.mean, config.std


def get_lr_scales(network: nn.Module) -> dict[nn.Parameter, float]:
    """Return the learning rate scale of each trainable parameter. It is 1 except in a pretrained encoder."""
    if isinstance(network, PretrainedUNet):
        return network.get_lr_scales()
    return {parameter: 1.0 for parameter in network.parameters() if parameter.requires_grad}


def convert_to_binary_logits(logits: Tensor, recipe: Recipe) -> Tensor:
    """Return (N, outputs, H, W) logits whose sigmoid is the probability of each output.

    Exclusive classes share a softmax with a background logit of 0. For one class, that is the sigmoid itself.
    """
    if recipe.class_count == 1 or recipe.classes_overlap:
        return logits
    log_probabilities = nn.functional.pad(logits, (0, 0, 0, 0, 1, 0)).log_softmax(dim=1)[:, 1:]
    return log_probabilities - (1 - log_probabilities.exp()).clamp(min=1e-6).log()


def compute_probe_logits(network: nn.Module, in_channels: int, size: int) -> list[float]:
    """Return a few logits for a fixed input. They distinguish different code that accepts the same weights."""
    with torch.no_grad():
        return run_probe(network, in_channels, size)[0, 0].diagonal()[:: size // 8].tolist()


def _call_factory(factory: NetworkFactory, in_channels: int, out_channels: int) -> nn.Module:
    try:
        parameters = inspect.signature(factory).parameters
        keywords = {name: out_channels for name in _CLASS_COUNT_KEYWORDS if name in parameters and out_channels > 1}
        if "in_channels" in parameters:  # segmentation_models.pytorch has it after other parameters
            network = factory(in_channels=in_channels, **keywords)
        else:
            network = factory(in_channels, **keywords) if parameters.keys() - keywords else factory(**keywords)
    except Exception as error:
        raise DermprepError(
            f"`network=` failed to create a network for {in_channels} input channels: {_format_error(error)}"
        ) from error
    if not isinstance(network, nn.Module):
        raise DermprepError(f"`network=` must return a torch.nn.Module, and returned a {type(network).__name__}.")
    return network


def _check_outputs_logits(network: nn.Module, in_channels: int, out_channels: int, size: int) -> None:
    """Raise unless `network` maps a (1, in_channels, size, size) batch to `out_channels` trainable logits per pixel."""
    try:
        with torch.enable_grad():
            output = run_probe(network, in_channels, size)
    except Exception as error:
        raise DermprepError(
            f"`network=` fails on a batch of shape {(1, in_channels, size, size)}: {_format_error(error)}"
        ) from error
    expected_shape = (1, out_channels, size, size)
    actual = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    if actual != expected_shape:
        channels = "one channel of logits" + (" for each class" if out_channels > 1 else "")
        raise DermprepError(f"`network=` must output {channels}, of shape {expected_shape}, not {actual}.")
    if output.grad_fn is None:
        raise DermprepError("`network=` has no trainable parameter.")
    if output.grad_fn.name().startswith(("Sigmoid", "Softmax", "LogSigmoid", "LogSoftmax")):
        raise DermprepError("`network=` must output logits. Remove its final sigmoid or softmax.")


def run_probe(network: nn.Module, in_channels: int, size: int) -> Tensor:
    """Move `network` to the CPU in evaluation mode, and return its output for a fixed input."""
    batch = torch.arange(in_channels * size * size, dtype=torch.float64).sin().float().view(1, in_channels, size, size)
    return to_device(network, torch.device("cpu")).eval()(batch.contiguous(memory_format=torch.channels_last))


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
