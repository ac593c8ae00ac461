"""Reading a source's files, and the digests of masks that have annotations."""

import zipfile

import pytest

from dermprep.pipeline import DermprepError, source_files
from dermprep.pipeline.masks.spec import Annotation, ClassEncoding, Shape
from dermprep.pipeline.source_files import SourceFile, list_files
from tests.helpers import encode_image, write_file
from tests.pipeline.datasets.helpers import plan_source, write_placeholder_images
from tests.pipeline.masks.helpers import RGB

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
TRIANGLE = Shape("polygon", (1.0, 2.0, 30.5, 4.0, 5.0, 26.0))


@pytest.mark.parametrize("name", ["cases.csv", "more.zip", "annotations.json"])
def test_lfs_pointer_for_shared_file_is_refused(name):
    write_placeholder_images(1)
    write_file(f"data/{name}", LFS_POINTER)
    with pytest.raises(DermprepError, match="Git LFS pointer"):
        plan_source()


def test_lfs_pointer_fails_its_image(build_store):
    write_file("data/a.jpg", LFS_POINTER)
    assert "a.jpg is a Git LFS pointer" in build_store().failed["a"]


def test_web_page_saved_as_zip_is_refused():
    path = write_file("ISIC-2017_Training_Data.zip", "<html><body>Moved</body></html>")
    with pytest.raises(DermprepError, match="is a web page"):
        list_files(str(path))


def test_oversized_zip_member_fails_only_its_image(build_store, monkeypatch):
    monkeypatch.setattr(source_files, "MAX_ZIP_MEMBER_BYTES", 1 << 20)
    with zipfile.ZipFile("data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", encode_image(RGB))
        archive.writestr("large.png", bytes(2 << 20))
    report = build_store("data.zip")
    assert report.built == 1
    assert "over the limit" in report.failed["large"]


def test_zip_member_outside_its_directory_is_ignored():
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("a.png", "a")
        archive.writestr("../b.png", "b")
    assert plan_source(source="data.zip").ignored == {"the path leads outside its directory": ["../b.png"]}


# Existing stores record these digests. If one changes, their masks are recomputed.


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Annotation(()), "a88ee7467f2a4f95"),
        (Annotation((TRIANGLE, Shape("coco runs", (), "5a")), 48, 64, True, "ab", (1,)), "85d4eeeceed9e632"),
    ],
)
def test_shape_digest_and_signature_are_stable(annotation, expected):
    file = SourceFile.from_annotation("a.json", annotation)
    assert (file.compute_content_digest(file.read_bytes()), file.signature) == (expected, expected)


@pytest.mark.parametrize(
    ("encoding", "digest", "signature"),
    [
        (ClassEncoding(), "94b378932c4e5c57", "0065f9f2e092d244a4"),
        (ClassEncoding("1", "0,1,2", "layer", True, True), "e716545f0735dbc5", "004b360fa40c65c2d5"),
    ],
)
def test_class_mask_digest_and_signature_are_stable(encoding, digest, signature):
    file = SourceFile("a.png", str(write_file("a.png", b"pixels")), signature="00").attach_encoding(encoding)
    assert (file.compute_content_digest(file.read_bytes()), file.signature) == (digest, signature)
