import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
from msgspec.structs import replace

from dermprep.model import calibrate, compare, evaluate, load, share, train
from dermprep.model.embeddings.outputs import SegmenterReference
from dermprep.model.runs.run import Run, copy_runs
from dermprep.pipeline import DermprepError, open_store
from dermprep.pipeline.images.synthetic import generate_lesion
from tests.helpers import read_tree, write_file, write_tiny_encoder
from tests.model.training.helpers import ONE_EPOCH, train_tiny

RGB = generate_lesion(50, 48, 64)[0]


def predict_scores(path, **options):
    return load(path, device="cpu", **options).predict(RGB).scores


def read_content(directory):
    return b"".join(str(path.relative_to(directory)).encode() + data for path, data in read_tree(directory).items())


def test_no_file_has_a_path_name_or_thumbnail(clinic):
    content = read_content(clinic.shared)
    hashes = [row.perceptual_hash for row in open_store(clinic.store).rows]
    assert [text for text in ["smith", str(Path(clinic.run).parent), *hashes] if text.encode() in content] == []


def test_only_documented_files_are_written(clinic):
    names = {path.name for path in read_tree(clinic.shared)}
    assert names == {"README.md", "run.json", "images.json", "weights.safetensors", ".dermprep-provenance"}


def test_init_path_and_annotator_are_removed(clinic):
    run = Run.from_directory(shutil.copytree(clinic.run, "run"))
    outputs = run.configuration.outputs
    run.configuration = replace(
        run.configuration,
        init="/home/smith/run",
        parameters=replace(run.configuration.parameters, annotator="smith", table="/home/smith/table.csv"),
        outputs=outputs | {"mask": replace(outputs["mask"], version="2+smith")},
    )
    run.save_records()
    assert b"smith" not in read_content(share("run", "shared", weights=clinic.weights))


def test_predictions_match_the_original(clinic):
    actual = predict_scores(clinic.shared, weights=clinic.weights)
    np.testing.assert_allclose(actual, predict_scores(clinic.run), atol=0.005)


def test_unchanged_encoder_tensors_are_omitted(clinic):
    keys = safetensors.torch.load_file(Path(clinic.shared, "weights.safetensors")).keys()
    assert "encoder.model.blocks.5.attn.qkv.weight" in keys
    assert keys.isdisjoint(["encoder.model.pos_embed", "encoder.model.blocks.0.attn.qkv.weight"])


def test_float16_encoder_file_gives_equal_predictions(clinic):
    tensors = safetensors.torch.load_file(clinic.weights)
    safetensors.torch.save_file({key: tensor.half() for key, tensor in tensors.items()}, "half.safetensors")
    actual = predict_scores(clinic.shared, weights="half.safetensors")
    np.testing.assert_array_equal(actual, predict_scores(clinic.shared, weights=clinic.weights))


def test_other_encoder_weights_are_refused(clinic):
    with pytest.raises(DermprepError, match="digest differs"):
        load(clinic.shared, weights=write_tiny_encoder(seed=1)["weights"])


def test_truncated_encoder_file_is_refused(clinic):
    with pytest.raises(DermprepError, match=r"part\.safetensors is damaged"):
        load(clinic.shared, weights=write_file("part.safetensors", Path(clinic.weights).read_bytes()[:9000]))


def test_offline_error_names_the_file_and_the_keyword(clinic):
    url = "https://huggingface.co/timm/test_vit.r160_in1k/resolve/main/model.safetensors"
    with pytest.raises(DermprepError, match=f"{url}.*`weights=`"):
        load(clinic.shared)


def test_cached_encoder_needs_no_request(clinic, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: clinic.weights)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *arguments: pytest.fail("a request was made"))
    assert predict_scores(clinic.shared).shape == (32, 32)


def test_other_weights_on_the_hub_are_refused(clinic, monkeypatch):
    other_path = write_tiny_encoder(seed=1)["weights"]
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: other_path)
    with pytest.raises(DermprepError, match="digest differs"):
        load(clinic.shared)


def test_whole_encoder_is_included_if_the_hub_is_unavailable(clinic):
    np.testing.assert_allclose(predict_scores(share(clinic.run, "shared")), predict_scores(clinic.run), atol=0.005)


def test_weights_without_effect_are_refused(clinic):
    with pytest.raises(DermprepError, match="has no effect"):
        load(clinic.run, weights=clinic.weights)


def test_copy_loads_without_hub_or_weights(clinic):
    copy_runs(clinic.shared, clinic.weights, Path("copy"))
    np.testing.assert_array_equal(predict_scores("copy"), predict_scores(clinic.shared, weights=clinic.weights))


def test_segmenter_reference_ignores_weights_of_another_encoder(clinic, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: clinic.weights)
    assert SegmenterReference.from_path(clinic.shared, "cpu", write_tiny_encoder(seed=1)["weights"]).weights is None


def test_compare_gives_weights_to_the_run_that_needs_them(clinic):
    comparison = compare(clinic.run, clinic.shared, clinic.store, weights=clinic.weights)
    assert comparison["difference"] == pytest.approx(0, abs=0.02)


def test_evaluate_leaves_a_shared_run_unchanged(clinic):
    before = read_tree(clinic.shared)
    evaluate(clinic.shared, clinic.store, weights=clinic.weights)
    assert read_tree(clinic.shared) == before


@pytest.mark.parametrize("keyword", ["resume", "overwrite"])
def test_train_refuses_to_write_into_a_shared_run(clinic, keyword):
    with pytest.raises(DermprepError, match="holds a shared run"):
        train(clinic.store, clinic.shared, **{keyword: True})


def test_fine_tuned_run_includes_all_weights(clinic, lesion_store):
    train(lesion_store, "tuned", init=clinic.shared, weights=clinic.weights, **ONE_EPOCH)
    assert predict_scores("tuned").shape == (32, 32)


def test_calibrated_copy_saves_its_evaluations(clinic, lesion_store):
    calibrate(clinic.shared, lesion_store, "validation", "calibrated", count=3, weights=clinic.weights)
    assert Path(evaluate("calibrated", clinic.store, weights=clinic.weights).summary["table"]).exists()


def test_folds_are_shared_as_an_ensemble(clinic):
    train_tiny(clinic.store, "folds", folds=2)
    assert len(load(share("folds", "shared")).runs) == 2
    assert "held-out, fold 2" in Path("shared/README.md").read_text()


def test_existing_files_are_kept(clinic):
    write_file("shared/README.md", "mine")
    with pytest.raises(DermprepError, match="is not empty"):
        share(clinic.run, "shared")
    assert Path("shared/README.md").read_text() == "mine"


def test_missing_card_is_refused(clinic):
    with pytest.raises(DermprepError, match=r"`card='absent\.md'`"):
        share(clinic.run, "shared", card="absent.md")


def test_card_has_the_authors_text_unchanged(clinic):
    assert "\nFails on *nails* {{ 1 }}.\n" in Path(clinic.shared, "README.md").read_text()


def test_card_has_counts_and_saved_evaluations(clinic):
    summary = json.loads(next(Path(clinic.run).glob("evaluations/*-test-*.json")).read_text())
    card = Path(clinic.shared, "README.md").read_text()
    assert "| custom dataset | 6 | 2 |" in card
    assert f"| custom dataset | test | typical, native size | 2 | {summary['jaccard']:.3f} (" in card


def test_command_names_the_card(clinic, run_cli):
    assert "README.md" in run_cli("share", clinic.run, "--out", "shared", "--weights", clinic.weights).output
