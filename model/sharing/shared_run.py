"""`share`: write a copy of a run that has a model card, and no paths, ids or thumbnails."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from dermprep.model.inference.torch_backend import require_network_used
from dermprep.model.networks import NetworkLike
from dermprep.model.networks.encoder_file import EncoderFile
from dermprep.model.networks.encoder_spec import download_weights
from dermprep.model.networks.registry import NetworkFactory, resolve_network_factory
from dermprep.model.runs.layout import CARD_FILENAME, PACKAGED_RUN_LOCATION, get_fold_directory
from dermprep.model.runs.records import (
    PUBLIC_PARAMETER_NAMES,
    Configuration,
    RunImages,
    StoreRecord,
    list_public_outputs,
)
from dermprep.model.runs.run import Run, open_runs
from dermprep.model.sharing.anonymization import anonymize_images
from dermprep.model.sharing.card import render_card
from dermprep.model.sharing.compression import compress_weights
from dermprep.pipeline.errors import DermprepError
from dermprep.pipeline.filesystem import StrPath, check_empty_directory, resolve_location, write_atomically
from dermprep.pipeline.outputs.spec import Parameters
from dermprep.pipeline.progress import logger
from dermprep.pipeline.provenance.outputs import OutputDirectory, stage_directory


def share(
    run: StrPath,
    out: StrPath,
    *,
    card: StrPath | None = None,
    weights: StrPath | None = None,
    network: NetworkLike = None,
) -> Path:
    """Write a copy of a run that can be published, with a model card in ``README.md``.

    The copy has no paths, image or patient ids, or thumbnails, and is accepted wherever a run is. Its weights are
    rounded to float16 where that is safe, and it omits the encoder's tensors that training left unchanged.

    Parameters
    ----------
    run : path
        A finished run, or a directory of folds.
    out : path
        A new or empty directory.
    card : path, optional
        A Markdown file with the author's own text, such as the license and known failures. It is included unchanged.
    weights : path, optional
        The encoder's safetensors file, from which users of the copy will load the omitted tensors. By default, the
        one on the model hub. If that is unavailable, no tensor is omitted.
    network : callable or str, optional
        The factory of a custom network, or its ``module:function`` name.

    Returns
    -------
    pathlib.Path
        The path `out`.

    Examples
    --------
    >>> sorted(path.name for path in share("runs/isic-default", "published").glob("[!.]*"))
    ['README.md', 'images.json', 'run.json', 'weights.safetensors']
    """
    author_text = _read_author_text(card) if card else ""
    originals = open_runs(run, weights, require_weights_used=False)
    require_network_used(originals, network)
    check_empty_directory(out, "empty")
    factory = resolve_network_factory(network)
    encoder_file = _open_encoder_file(originals[0], weights)
    with stage_directory(OutputDirectory(out, "share")) as directory:
        copies = []
        for number, original in enumerate(originals, 1):
            run_directory = get_fold_directory(directory, number) if len(originals) > 1 else directory
            copies.append(_write_shared_run(original, run_directory, encoder_file, factory))
        if weights and not any(copy.results.omitted_encoder for copy in copies):
            logger.warning(f"The copy includes the whole encoder, and does not need `weights={str(weights)!r}`.")
        card_text = render_card(originals, copies, author_text, uses_hub_file=not weights)
        write_atomically(directory / CARD_FILENAME, card_text.encode())
    return Path(out)


def _read_author_text(path: StrPath) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise DermprepError(f"`card={str(path)!r}` is not a readable text file in UTF-8: {error}") from error


def _open_encoder_file(run: Run, weights: StrPath | None) -> EncoderFile | None:
    """The file that `run` was trained from is not the default, because other people may not have it."""
    encoder = run.configuration.recipe.encoder
    if weights and not encoder:
        raise DermprepError(f"`weights={str(weights)!r}` has no effect: {run.name} has no pretrained encoder.")
    if not encoder:
        return None
    try:
        path = resolve_location(weights) if weights else download_weights(encoder)
    except DermprepError as error:
        logger.warning(f"The copy includes the whole encoder, which makes it larger. {error}")
        return None
    return EncoderFile(path)


def _write_shared_run(
    original: Run, directory: Path, encoder_file: EncoderFile | None, factory: NetworkFactory | None
) -> Run:
    network = original.load_network(factory)
    tensors, omitted_encoder = compress_weights(original, network, encoder_file)
    datasets = [store.dataset for store in original.provenance.stores]
    run = Run(
        directory,
        _anonymize_configuration(original.configuration),
        replace(original.provenance, stores=[StoreRecord("", name) for name in datasets], is_shared=True),
        replace(original.results, omitted_encoder=omitted_encoder),
    )
    if run.results.probe_logits:
        run.results.probe_logits = run.probe_network(network)
    run.save_weights(tensors)
    run.save_images(_anonymize_run_images(original.read_images(), datasets))
    run.save_records()
    return run


def _anonymize_configuration(configuration: Configuration) -> Configuration:
    output_names = list_public_outputs(configuration.outputs, configuration.channels)
    return replace(
        configuration,
        init=configuration.init if configuration.init == PACKAGED_RUN_LOCATION else "",
        weights="",
        parameters=Parameters(**{name: getattr(configuration.parameters, name) for name in PUBLIC_PARAMETER_NAMES}),
        outputs={name: configuration.outputs[name] for name in output_names},
    )


def _anonymize_run_images(images: RunImages, datasets: Sequence[str]) -> RunImages:
    return RunImages(
        train=anonymize_images(images.train, datasets),
        validation=anonymize_images(images.validation, datasets),
        inherited=anonymize_images(images.inherited),  # these two are not from the run's stores
        calibrated=anonymize_images(images.calibrated),
    )
