import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from sklearn.metrics import jaccard_score

from dermprep.model import evaluate, load, predict
from dermprep.model.inference.torch_backend import TorchBackend
from dermprep.pipeline import DermprepError, open_store
from dermprep.pipeline.images.synthetic import generate_lesion
from dermprep.pipeline.provenance.outputs import OutputDirectory
from tests.browser import get_card_titles, get_image_sizes, open_page
from tests.helpers import read_csv, write_file, write_pair, write_zip

IMAGE_IDS = ["=1+1", "<img src=x onerror=alert(1)>", "a</script><script>alert(1)", "{{7}} é", "plain"]


def predict_with_state(directory, *arguments, **options):
    """Call `predict` from a module-scoped fixture, with the per-user state in `directory`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(directory / "state"))
        return predict(*arguments, **options)


def read_mask(directory, image_id):
    return np.asarray(Image.open(directory / f"{image_id}_segmentation.png"))


def read_review_rows(directory):
    """Return the rows of ``predictions.csv`` by image id, without the apostrophe that escapes a formula."""
    return {row["id"].lstrip("'"): row for row in read_csv(directory / "predictions.csv")}


@pytest.fixture(scope="module")
def result(trained_run, tmp_path_factory):
    """The result of predicting `IMAGE_IDS` and the unreadable image ``broken``."""
    directory = tmp_path_factory.mktemp("review")
    for index, image_id in enumerate(IMAGE_IDS):
        write_file(directory / f"images/{image_id}.png", np.roll(generate_lesion(300 + index, 60, 90)[0], 9 * index, 1))
    write_file(directory / "images/broken.jpg", "not an image")
    return predict_with_state(directory, trained_run, directory / "images", directory / "out")


def test_unreadable_image_fails_by_id(result):
    assert list(result.failed) == ["broken"]


def test_table_escapes_formulas(result):
    assert {row["id"] for row in read_csv(result.out / "predictions.csv")} == {"'=1+1", *IMAGE_IDS[1:]}


@pytest.mark.parametrize("image_id", IMAGE_IDS)
def test_table_row_describes_mask(result, image_id):
    row = read_review_rows(result.out)[image_id]
    mask = read_mask(result.out, image_id) > 0
    assert (int(row["area"]), int(row["regions"])) == (mask.sum(), ndimage.label(mask, np.ones((3, 3)))[1])
    assert (row["touches_border"] == "yes") == (mask.sum() > mask[1:-1, 1:-1].sum())


class TestReviewGallery:
    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, result):
        with open_page(result.out / "review.html") as page:
            yield page

    def test_ids_are_shown_as_text_by_ascending_confidence(self, result, page):
        rows = read_review_rows(result.out)
        page.get_by_text("Masks (5)").click()
        assert get_card_titles(page) == sorted(rows, key=lambda image_id: float(rows[image_id]["confidence"]))

    def test_thumbnails_keep_aspect_ratio(self, page):
        page.get_by_text("Masks (5)").click()
        assert get_image_sizes(page) == {(90, 60)}

    def test_failed_images_have_their_own_section(self, page):
        page.get_by_text("Failed (1)").click()
        assert get_card_titles(page) == ["broken"]


class TestPredictionOfStoreSource:
    @pytest.fixture(scope="class", params=[1, None], ids=["one thread", "all cores"])
    @classmethod
    def recording(cls, request, trained_run, lesion_store, tmp_path_factory):
        """The `workers` argument, the output directory and the network's input batches, for the store's source."""
        directory = tmp_path_factory.mktemp("source")
        archive = write_zip(lesion_store.parent / "data", directory / "data.zip")
        batches = []
        call_backend = TorchBackend.__call__

        def record_batch(backend, arrays):
            batches.append(arrays)
            return call_backend(backend, arrays)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TorchBackend, "__call__", record_batch)
            predict_with_state(directory, trained_run, archive, directory / "out", workers=request.param)
        return request.param, directory / "out", batches

    def test_network_inputs_equal_stored_channels(self, recording, lesion_store):
        workers, _, batches = recording
        store = open_store(lesion_store)
        normalize_order = list if workers == 1 else sorted  # several threads finish in any order
        for name in batches[0]:
            inputs = [values.tobytes() for arrays in batches for values in arrays[name]]
            assert normalize_order(inputs) == normalize_order(store.read(name, row).tobytes() for row in range(80))

    def test_masks_are_binary_at_native_size(self, recording):
        masks = np.array([Image.open(path) for path in recording[1].glob("*.png")])
        assert (masks.shape, set(np.unique(masks))) == ((80, 60, 80), {0, 255})

    def test_masks_have_jaccard_that_evaluate_reports(self, recording, trained_run, lesion_store):
        for row in evaluate(trained_run, lesion_store, out="scores.csv").table:
            truth = np.asarray(Image.open(lesion_store.parent / f"data/masks/{row['id']}.png")) > 128
            expected = jaccard_score(truth.ravel(), read_mask(recording[1], row["id"]).ravel() > 128)
            assert row["jaccard"] == pytest.approx(expected, abs=1e-9)


def test_image_with_two_source_masks_is_predicted(trained_run):
    write_pair("images/a.jpg", "images/a_mask.png", 0)
    write_file("images/a_gt.png", generate_lesion(1, 48, 64)[1])
    assert predict(trained_run, "images", "out").written == ["a"]


def test_two_images_with_same_id_fail(trained_run):
    for seed, name in enumerate(["a.jpg", "b.jpg", "b.jpeg"]):
        write_pair(f"images/{name}", None, seed)
    assert "2 images" in predict(trained_run, "images", "out").failed["b"]


def test_torch_thread_count_is_restored(trained_run):
    write_pair("images/a.jpg", None, 0)
    write_pair("images/b.jpg", None, 1)
    thread_count = torch.get_num_threads()
    predict(trained_run, "images", "out")
    assert torch.get_num_threads() == thread_count


def test_images_inside_output_directory_are_ignored(trained_run):
    write_pair("images/a.jpg", None, 0)
    write_pair("images/out/b.jpg", None, 1)
    assert predict(trained_run, "images", "images/out").ignored == {"inside the output directory": ["out/b.jpg"]}


def test_unknown_format_is_rejected(trained_run):
    with pytest.raises(DermprepError, match="`format='tiff'` must be one of"):
        predict(trained_run, "images", "out", format="tiff")


@pytest.mark.parametrize("arguments", [["RUN"], ["RUN", "RUN"], ["model.onnx"], ["pretrained"]])
def test_missing_image_path_is_reported(trained_run, run_cli, arguments):
    arguments = [trained_run if argument == "RUN" else argument for argument in arguments]
    assert "is a model. After it, pass" in run_cli("predict", *arguments, "--out", "out", status=1).stderr


def test_omitted_run_is_packaged_model(packaged_run, run_cli):
    write_pair("images/a.jpg", None, 0)
    predict("images", out="python")
    run_cli("predict", "images", "--out", "command")
    model_ids = {
        OutputDirectory(out, "predict").verify_file("a_segmentation.png").model_id for out in ("python", "command")
    }
    assert model_ids == {load().spec.model_id}


def test_second_pass_option_reaches_segmenter(trained_run, run_cli):
    write_pair("images/a.jpg", None, 0)
    run_cli("predict", trained_run, "images", "--out", "out", "--second-pass")
    model_id = OutputDirectory("out", "predict").verify_file("a_segmentation.png").model_id
    assert model_id == load(trained_run, second_pass=True).spec.model_id != load(trained_run).spec.model_id


def test_missing_output_directory_is_reported():
    with pytest.raises(DermprepError, match="`out=` is required"):
        predict("images", "out")
