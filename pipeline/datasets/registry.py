"""The registry of public datasets: the file layout, tables and download of each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from dermprep.pipeline.datasets.names import DEFAULT_SPLIT_FRACTIONS, SPLIT_ALIASES, TRAIN_VALIDATION_FRACTIONS
from dermprep.pipeline.datasets.pairing import Entry, Listing
from dermprep.pipeline.datasets.spec import LabelSchema
from dermprep.pipeline.source_files import SourceFile

_OUTSIDE_LAYOUT = "not part of this dataset's layout"

_ISIC_IMAGE = r"[^/]*/(?:.*/)?(?P<name>[^/]+)(?<!_superpixels)(?<!_segmentation)(?<!_overlay)"
_ISIC_MASK = r"[^/]*/(?:.*/)?(?P<name>[^/]+)_segmentation"
_WATERLOO = r"(?P<label>(?:not)?melanoma)/(?P<site>dermis|dermquest)/(?P<name>(?P<case>[^/_]+)[^/]*)"
_DERMOFIT = r"(?P<label>ak|bcc|df|iec|mel|ml|pyo|scc|sk|vasc)/(?P<name>[^/]+)/(?P=name)"
_ISIC_ID = r"(?P<name>ISIC_\d+)"
_ISIC_TEST = r"(?:(?:ISIC_20\d\d_|jpeg/)(?P<split>Test)(?:_\w+)?/(?:.*/)?)?"
_PAD = r"(?P<name>PAT_\d+_\d+_\d+)"
_ANY_MASK = r"_(?!superpixels|downsampled|overlay|stages|attribute)[^/]+"
_NON_COMMERCIAL = "CC BY-NC 4.0, which forbids commercial use"
_ISIC_2017_ZIPS = {
    "ISIC-2017_Training_Data.zip": "a14a7e622c67a358797ae59abb8a0b0c",
    "ISIC-2017_Training_Part1_GroundTruth.zip": "77fdbeb6fbec4139937224416b250f4c",
    "ISIC-2017_Validation_Data.zip": "8d6419d942112f709894c0d82f6c9038",
    "ISIC-2017_Validation_Part1_GroundTruth.zip": "64d3e68fa2deeb8a5e89aa8dec2efd44",
    "ISIC-2017_Test_v2_Data.zip": "5f6a0b5e1f2972bd1f5ea02680489f09",
    "ISIC-2017_Test_v2_Part1_GroundTruth.zip": "b1742de6bd257faca3b2b21a4aa3b781",
}


@dataclass(frozen=True)
class DownloadSpec:
    """The files that ISIC serves publicly in the directory `year`. `files` maps each name to its MD5, or to ""."""

    year: int
    gigabytes: float  # approximate
    license: str
    files: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The declaration of a public dataset.

    Attributes
    ----------
    image_pattern, mask_pattern
        Case-insensitive regular expressions that match the end of a path without its extension. Their named groups
        fill in the templates, and a group named ``split`` gives the split.
    site_template
        Gives the metadata column ``site``.
    split_fractions
        How to divide the images that have no official split.
    image_directory_pattern
        If any image is in a directory that matches, image files elsewhere are ignored.
    label_schema
        The format of its optional label tables.
    table_pattern
        Matches the end of the names of its required tables, whose column roles are detected.
    columns
        The default `columns` option, for the tables that have those columns.
    required_group
        ``patient`` or ``lesion``: the id without which its images cannot be split.
    access_instructions
        How to obtain a dataset that has no `download`.
    """

    image_pattern: str
    mask_pattern: str
    example_path: str
    id_template: str = "{name}"
    label_template: str = ""
    group_template: str = ""
    site_template: str = ""
    split_fractions: Mapping[str, float] = field(default_factory=lambda: DEFAULT_SPLIT_FRACTIONS)
    image_directory_pattern: str = ""
    label_schema: LabelSchema | None = None
    table_pattern: str = ""
    columns: str = ""
    required_group: str = ""
    download: DownloadSpec | None = None
    access_instructions: str = ""

    def pair_files(self, files: list[SourceFile], root_name: str) -> Listing:
        """Pair the `files` of a source named `root_name`, which may itself be one of the layout's directories."""
        listing = Listing(split_fractions=self.split_fractions)
        images = []
        masks = []
        sites = {}
        image_regex, mask_regex = (re.compile(rf"/{x}\.\w+$", re.I) for x in (self.image_pattern, self.mask_pattern))
        for file in listing.filter_image_files(files):
            path = f"/{root_name}/{file.name}"
            if match := mask_regex.search(path):
                masks.append((self.id_template.format_map(match).lower(), file))
            elif match := image_regex.search(path):
                image_id = self.id_template.format_map(match)
                split = SPLIT_ALIASES.get((match.groupdict().get("split") or "").lower(), "")
                label = self.label_template.format_map(match).lower()
                sites[image_id] = self.site_template.format_map(match).lower()
                group = self.group_template.format_map(match)
                images.append((image_id.lower(), Entry(image_id, file, split=split, label=label, group=group)))
            else:
                listing.ignored[_OUTSIDE_LAYOUT].append(file.name)
        listing.add_pairs(self._filter_by_directory(images, listing), masks)
        if self.site_template:
            listing.metadata["site"] = [sites[entry.id] for entry in listing.entries]
        if self.split_fractions == DEFAULT_SPLIT_FRACTIONS and any(entry.split == "test" for entry in listing.entries):
            listing.split_fractions = TRAIN_VALIDATION_FRACTIONS
        return listing

    def _filter_by_directory(
        self, images: Sequence[tuple[str, Entry]], listing: Listing
    ) -> Sequence[tuple[str, Entry]]:
        regex = re.compile(rf"(^|/)({self.image_directory_pattern})/[^/]+$", re.I)
        if not self.image_directory_pattern or not any(regex.search(entry.image.name) for _, entry in images):
            return images
        for _, entry in images:
            if not regex.search(entry.image.name):
                listing.ignored[_OUTSIDE_LAYOUT].append(entry.image.name)
        return [(key, entry) for key, entry in images if regex.search(entry.image.name)]


def _expand_file_names(template: str, *choices: str) -> dict[str, str]:
    """Fill in `template` with each combination of the space-separated `choices`. These files have no known MD5."""
    return {template.format(*words): "" for words in product(*map(str.split, choices))}


LAYOUTS = {
    "isic2016": Layout(
        image_pattern=r"ISBI2016_ISIC_Part1_(?:Training|(?P<split>Test))_Data" + _ISIC_IMAGE,
        mask_pattern=r"ISBI2016_ISIC_Part1_\w+_GroundTruth" + _ISIC_MASK,
        example_path="ISBI2016_ISIC_Part1_Training_Data/ISIC_0000000.jpg",
        split_fractions=TRAIN_VALIDATION_FRACTIONS,
        label_schema=LabelSchema(
            file_pattern=r"Part3_\w+_GroundTruth\.csv",
            id_pattern=r"ISIC_\w+",
            columns={"benign_malignant": 1},  # the official files have no header
            labels={"benign": "benign", "0": "benign", "malignant": "melanoma", "1": "melanoma"},
        ),
        download=DownloadSpec(
            2016, 0.9, "CC0", _expand_file_names("ISBI2016_ISIC_Part1_{}_{}.zip", "Training Test", "Data GroundTruth")
        ),
    ),
    "isic2017": Layout(
        image_pattern=r"ISIC-2017_(?P<split>Training|Validation|Test)(?:_v2)?_Data" + _ISIC_IMAGE,
        mask_pattern=r"ISIC-2017_\w+_Part1_GroundTruth" + _ISIC_MASK,
        example_path="ISIC-2017_Training_Data/ISIC_0000000.jpg",
        label_schema=LabelSchema(
            file_pattern=r"Part3_GroundTruth\.csv",
            id_pattern=r"ISIC_\w+",
            columns={"melanoma": 1, "seborrheic_keratosis": 2},
            labels={"0,0": "nevus", "0,1": "seborrheic_keratosis", "1,0": "melanoma", "1,1": "melanoma"},
        ),
        download=DownloadSpec(
            2017,
            12,
            "CC0",
            _ISIC_2017_ZIPS | _expand_file_names("ISIC-2017_{}_Part3_GroundTruth.csv", "Training Validation Test_v2"),
        ),
    ),
    "isic2018": Layout(
        image_pattern=r"ISIC2018_Task1-2_(?P<split>Training|Validation|Test)_Input" + _ISIC_IMAGE,
        mask_pattern=r"ISIC2018_Task1_\w+_GroundTruth" + _ISIC_MASK,
        example_path="ISIC2018_Task1-2_Training_Input/ISIC_0000000.jpg",
        download=DownloadSpec(
            2018,
            13,
            "CC0",
            _expand_file_names("ISIC2018_Task1-2_{}_Input.zip", "Training Validation Test")
            | _expand_file_names("ISIC2018_Task1_{}_GroundTruth.zip", "Training Validation Test"),
        ),
    ),
    "isic2019": Layout(
        image_pattern=_ISIC_TEST + r"(?P<name>ISIC_\d+(?:_downsampled)?)",
        mask_pattern=r"(?P<name>ISIC_\d+(?:_downsampled)?)" + _ANY_MASK,
        example_path="ISIC_2019_Training_Input/ISIC_0000000.jpg",
        table_pattern=r"ISIC_2019_\w+_(GroundTruth|Metadata)\.csv",
        required_group="lesion",
        download=DownloadSpec(
            2019,
            13,
            _NON_COMMERCIAL,
            _expand_file_names("ISIC_2019_{}_{}", "Training Test", "Input.zip GroundTruth.csv Metadata.csv"),
        ),
    ),
    "isic2020": Layout(
        image_pattern=_ISIC_TEST + _ISIC_ID,
        mask_pattern=_ISIC_ID + _ANY_MASK,
        example_path="train/ISIC_0015719.jpg",
        table_pattern=r"(ISIC_2020_\w+_(GroundTruth(_v2)?|Metadata)|(^|/)(train|test))\.csv",
        required_group="patient",
        download=DownloadSpec(
            2020, 25, _NON_COMMERCIAL, _expand_file_names("ISIC_2020_Training_{}", "JPEG.zip GroundTruth_v2.csv")
        ),
    ),
    "isic2024": Layout(
        image_pattern=_ISIC_ID,
        mask_pattern=_ISIC_ID + _ANY_MASK,
        example_path="ISIC_2024_Training_Input/ISIC_0015670.jpg",
        table_pattern=r"(ISIC_2024_\w+_(GroundTruth|Supplement)|(^|/|train-)metadata)\.csv",
        columns="label=target",
        required_group="patient",
        download=DownloadSpec(
            2024,
            1.3,
            _NON_COMMERCIAL,
            _expand_file_names("ISIC_2024_Training_{}", "Input.zip GroundTruth.csv Supplement.csv"),
        ),
    ),
    "isic-archive": Layout(
        image_pattern=_ISIC_ID,
        mask_pattern=_ISIC_ID + _ANY_MASK,
        example_path="ISIC_0000000.jpg",
        table_pattern=r"metadata[^/]*\.csv",
        access_instructions="Choose images with isic-cli's `isic image download`, each under its own license",
    ),
    "ham10000": Layout(
        image_pattern=_ISIC_ID,
        mask_pattern=_ISIC_ID + _ANY_MASK,
        example_path="HAM10000_images_part_1/ISIC_0024306.jpg",
        image_directory_pattern=r"images|HAM10000_images\w*|ISIC2018_Task3_Training_Input",
        table_pattern=r"(HAM10000_metadata(\.csv|\.tab|\.xlsx)?|ISIC2018_Task3_Training_(GroundTruth|LesionGroupings)\.csv)",
        required_group="lesion",
        download=DownloadSpec(
            2018,
            2.8,
            _NON_COMMERCIAL,
            _expand_file_names("ISIC2018_Task3_Training_{}", "Input.zip GroundTruth.zip LesionGroupings.csv"),
        ),
    ),
    "pad-ufes-20": Layout(
        image_pattern=_PAD,
        mask_pattern=_PAD + _ANY_MASK,
        example_path="imgs_part_1/PAT_8_15_820.png",
        image_directory_pattern=r"imgs_part_\d",
        table_pattern=r"(^|/)metadata\.csv",
        required_group="patient",
        access_instructions="Download PAD-UFES-20 (CC BY 4.0) from Mendeley Data",
    ),
    "ph2": Layout(
        image_pattern=r"(?P<name>IMD\d+)_Dermoscopic_Image/(?P=name)",
        mask_pattern=r"(?P<name>IMD\d+)_lesion/(?P=name)_lesion",
        example_path="IMD003/IMD003_Dermoscopic_Image/IMD003.bmp",
        split_fractions={"test": 1.0},
        label_schema=LabelSchema(
            file_pattern=r"PH2_dataset\.(txt|csv|tsv)",
            id_pattern=r"IMD\d+",
            columns={"Clinical Diagnosis": 4},  # each || in the official table encloses an empty column
            labels={"0": "common_nevus", "1": "atypical_nevus", "2": "melanoma"},
        ),
        access_instructions="Ask the ADDI project at the University of Porto for PH2",
    ),
    "dermofit": Layout(
        image_pattern=_DERMOFIT,
        mask_pattern=_DERMOFIT + "mask",
        example_path="mel/A102a/A102a.png",
        label_template="{label}",
        split_fractions={"train": 0.6, "validation": 0.1, "test": 0.3},
        access_instructions="License the Dermofit Image Library from Edinburgh Innovations, University of Edinburgh",
    ),
    "waterloo": Layout(
        image_pattern=_WATERLOO + "_orig",
        mask_pattern=_WATERLOO + "_contour",
        example_path="skin_data/melanoma/dermquest/SSM1_orig.jpg",
        id_template="{label}/{site}/{name}",
        label_template="{label}",
        group_template="{label}/{site}/{case}",
        site_template="{site}",
        access_instructions=(
            "Ask the Vision and Image Processing Lab at the University of Waterloo for its skin cancer set"
        ),
    ),
}
