"""The manual's commands and Python blocks, then the docstrings' examples, run in order on generated images.

The recipes, the ablation and the cross-validation are reduced to a minimal size, and no encoder is downloaded.
"""

import doctest
import importlib
import re
import shlex
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import timm
from msgspec.structs import replace

from dermprep.model import ablation, recipes
from dermprep.model.classification import fit
from dermprep.model.embeddings import outputs
from dermprep.model.networks.encoder_spec import EncoderSpec
from dermprep.pipeline.building import cluster
from dermprep.pipeline.images.synthetic import generate_lesion, write_lesions
from tests.helpers import write_file, write_pair, write_tiny_encoder

REPOSITORY_ROOT = Path(__file__).parents[1]
# In order of execution: a page may use the stores and runs of those before it.
PAGE_NAMES = (
    "datasets",
    "store",
    "tables",
    "training",
    "scoring",
    "predicting",
    "review",
    "sharing",
    "preprocessing",
    "annotations",
    "classes",
    "classifier",
    "studies",
    "fine-tuning",
    "audit",
    "results",
)
PAGES = [REPOSITORY_ROOT / "README.md", *(REPOSITORY_ROOT / "docs" / f"{name}.md" for name in PAGE_NAMES)]
SKIPPED_COMMAND_PREFIXES = ("python3.14 -m venv", "set -e")  # `.ci/run` tests the installation
# The values of these options are replaced by 1.
REDUCED_OPTION_PATTERN = re.compile(r"(--seeds|--epochs) \d+")
SLURM_MODULE_NAME = "dask_jobqueue"


@pytest.fixture
def example_sources():
    """Write small generated versions of the sources that the manual names."""
    write_lesions(Path("demo/data"), 12, height=48, width=64)
    seeds = iter(range(100, 999))
    for split_name, image_count in (("Training", 8), ("Validation", 2), ("Test_v2", 2)):
        prefix = f"data/isic2017/ISIC-2017_{split_name}"
        names = [f"ISIC_{next(seeds):07}" for _ in range(image_count)]
        for name in names:
            write_pair(
                f"{prefix}_Data/{name}.jpg", f"{prefix}_Part1_GroundTruth/{name}_segmentation.png", int(name[5:])
            )
        rows = [f"{name},{index % 2}.0,0.0" for index, name in enumerate(names)]
        write_file(f"{prefix}_Part3_GroundTruth.csv", "\n".join(["image_id,melanoma,seborrheic_keratosis", *rows]))
    for name in ("IMD001", "IMD002"):
        prefix = f"data/ph2/{name}/{name}"
        write_pair(f"{prefix}_Dermoscopic_Image/{name}.bmp", f"{prefix}_lesion/{name}_lesion.bmp", next(seeds))
        write_pair(f"photos/{name}.jpg", None, next(seeds))
    for number in range(12):
        rgb, mask = generate_lesion(next(seeds), 48, 64)
        write_file(f"data/wounds/images/{number}.png", rgb)
        write_file(f"data/wounds/masks/{number}.png", ((mask > 0) * (np.arange(64) // 4 % 3 + 1)).astype(np.uint8))
    for number in range(1, 11):
        for stem in (f"melanoma/dermquest/SSM{number}", f"notmelanoma/dermquest/NM{number}"):
            rgb, mask = generate_lesion(next(seeds), 96, 128)
            write_file(f"data/waterloo/{stem}_orig.jpg", rgb)
            write_file(f"data/waterloo/{stem}_contour.png", mask)
    rows = ["image_id,lesion_id,dx,age,sex,localization"]
    for number in range(12):
        write_pair(f"data/ham10000/images/ISIC_{(seed := next(seeds)):07}.jpg", None, seed)
        label, sex = ("nv", "mel", "bcc")[number % 3], ("female", "male")[number % 2]
        rows.append(f"ISIC_{seed:07},HAM_{number:07},{label},{30 + number},{sex},back")
    write_file("data/ham10000/HAM10000_metadata.csv", "\n".join(rows))


@pytest.fixture
def minimal_defaults(monkeypatch):
    default = replace(recipes.RECIPES["default"], encoder="test_resnet", input_size=32, epochs=12, learning_rate=0.02)
    monkeypatch.setitem(recipes.RECIPES, "default", default)
    monkeypatch.setitem(recipes.RECIPES, "fast", replace(default, name="fast", epochs=1))
    for name in ("scratch", "paper"):
        monkeypatch.setitem(recipes.RECIPES, name, replace(recipes.RECIPES[name], width=2, input_size=32, epochs=1))
    monkeypatch.setattr(ablation, "MODELS", {name: ablation.MODELS[name] for name in ("rgb", "all")})
    monkeypatch.setattr(fit, "DEFAULT_FOLD_COUNT", 2)
    monkeypatch.setattr(fit, "DEFAULT_REPEAT_COUNT", 1)


@pytest.fixture
def offline_encoders(monkeypatch):
    """Replace downloaded weights by random ones, and every embedding encoder by a tiny one."""
    create_model = timm.create_model

    def create_model_offline(name, pretrained=False, **options):
        return create_model(name, pretrained and "file" in options.get("pretrained_cfg_overlay", {}), **options)

    monkeypatch.setattr(timm, "create_model", create_model_offline)
    encoder = EncoderSpec.from_name(*write_tiny_encoder().values())
    monkeypatch.setattr(EncoderSpec, "from_name", lambda name=None, weights=None: encoder)
    monkeypatch.setattr(outputs, "DEFAULT_ENCODER", encoder.name)


@pytest.fixture
def shared_cluster(monkeypatch, client):
    monkeypatch.setattr(cluster, "start_local_cluster", lambda *arguments: nullcontext(cluster.Cluster(client)))


def run_shell_block(block, run_cli):
    for line in block.replace("\\\n", "").splitlines():
        words = shlex.split(REDUCED_OPTION_PATTERN.sub(r"\1 1", line), comments=True)
        if words and not line.startswith(SKIPPED_COMMAND_PREFIXES):
            run_cli(*(words[1:] if words[0] == "dermprep" else words))


def run_page(page, run_cli):
    for language, block in re.findall(r"```(sh|python|toml|csv)\n(.*?)```", page.read_text(), re.DOTALL):
        if file_name_match := re.match(r"# ([\w/]+\.(?:py|toml|csv))\n", block):
            write_file(file_name_match[1], block)
        elif language == "sh":
            run_shell_block(block, run_cli)
        elif SLURM_MODULE_NAME not in block:
            exec(compile(block, page.name, "exec"), {"__name__": "__main__"})


def import_modules_with_examples():
    paths = sorted(
        path for package in ("cli", "model", "pipeline") for path in REPOSITORY_ROOT.glob(f"{package}/**/*.py")
    )
    return [
        importlib.import_module(".".join(["dermprep", *path.relative_to(REPOSITORY_ROOT).with_suffix("").parts]))
        for path in paths
        if ">>>" in path.read_text()
    ]


@pytest.mark.usefixtures("example_sources", "minimal_defaults", "offline_encoders", "packaged_run", "shared_cluster")
def test_manual_and_docstring_examples_run(run_cli, subtests):
    for page in PAGES:
        run_page(page, run_cli)
    assert Path("scores.csv").exists()
    assert Path("runs/erythema/report.html").exists()
    modules = import_modules_with_examples()
    assert len(modules) > 10
    for module in modules:
        with subtests.test(module.__name__):
            assert doctest.testmod(module).failed == 0
