import numpy as np
import pytest

from dermprep.pipeline.transforms.border import find_content_box

SKIN_COLOR = (220, 170, 150)
FRAME_COLOR = (6, 5, 8)
HEIGHT, WIDTH = 300, 400
FULL_BOX = (0, 0, HEIGHT, WIDTH)


def create_skin(color=SKIN_COLOR, shape=(HEIGHT, WIDTH)):
    return (np.random.default_rng(0).integers(-3, 4, (*shape, 1)) + color).astype(np.uint8)


def compute_distances(center=(HEIGHT / 2, WIDTH / 2), shape=(HEIGHT, WIDTH)):
    y, x = np.indices(shape, sparse=True)
    return np.hypot(y - center[0], x - center[1])


def crop_to_box(array, box):
    top, left, bottom, right = box
    return array[top:bottom, left:right]


@pytest.mark.parametrize("box", [(40, 0, 260, 400), (0, 53, 300, 347), (1, 2, 297, 396), (0, 0, 300, 371)])
@pytest.mark.parametrize("color", [SKIN_COLOR, (70, 45, 35)])
def test_black_bars_are_removed_exactly(box, color):
    rgb = np.full((HEIGHT, WIDTH, 3), FRAME_COLOR, np.uint8)
    crop_to_box(rgb, box)[:] = color
    assert find_content_box(rgb) == box


@pytest.mark.parametrize("scale", [0.5, 1, 4])
@pytest.mark.parametrize(("center", "radius"), [((150, 200), 130), ((150, 200), 215), ((140, 170), 185)])
def test_circular_frame_is_removed(center, radius, scale):
    shape = (round(HEIGHT * scale), round(WIDTH * scale))
    rgb = create_skin(shape=shape)
    is_frame = compute_distances(np.multiply(center, scale), shape) > radius * scale
    rgb[is_frame] = FRAME_COLOR
    assert crop_to_box(is_frame, find_content_box(rgb)).mean() < 0.002


def test_crop_is_close_to_inscribed_square():
    rgb = create_skin()
    rgb[compute_distances() > 140] = FRAME_COLOR
    assert crop_to_box(rgb[..., 0], find_content_box(rgb)).size > 0.9 * 2 * 140**2


@pytest.mark.parametrize("artifact", ["timestamp", "bright_edge", "changed_aspect_ratio"])
def test_frame_is_removed_despite_artifact(artifact):
    rgb = create_skin()
    is_frame = compute_distances() > 145
    rgb[is_frame] = FRAME_COLOR
    if artifact == "timestamp":
        rgb[275:287, 330:385] = (255, 60, 30)
    elif artifact == "bright_edge":
        rgb[[0, -1]] = rgb[:, [0, -1]] = 200
    else:
        columns = np.arange(HEIGHT) * WIDTH // HEIGHT
        rgb, is_frame = rgb[:, columns], is_frame[:, columns]
    assert crop_to_box(is_frame, find_content_box(rgb)).mean() < 0.002


@pytest.mark.parametrize("color", [(110, 70, 50), (10, 8, 8)])
@pytest.mark.parametrize(("center", "radius"), [((150, 200), 125), ((150, 85), 28), ((40, 200), 30)])
def test_lesion_inside_frame_is_not_cut(center, radius, color):
    rgb = create_skin()
    is_frame = compute_distances() > 145
    is_lesion = (compute_distances(center) < radius) & ~is_frame
    rgb[is_frame], rgb[is_lesion] = FRAME_COLOR, color
    assert crop_to_box(is_lesion, find_content_box(rgb)).sum() == is_lesion.sum()


@pytest.mark.parametrize(("center", "radius"), [((0, 0), 120), ((150, 0), 100), ((150, -100), 250), ((-300, 200), 400)])
def test_black_lesion_at_edge_is_not_cropped(center, radius):
    rgb = create_skin()
    rgb[compute_distances(center) < radius] = FRAME_COLOR
    assert find_content_box(rgb) == FULL_BOX


@pytest.mark.parametrize("color", [SKIN_COLOR, (70, 45, 35), (25, 18, 15)])
@pytest.mark.parametrize("lighting", ["uniform", "radial", "lateral"])
def test_frameless_image_is_not_cropped(color, lighting):
    gains = {
        "uniform": np.ones((HEIGHT, WIDTH)),
        "radial": np.exp(-((compute_distances() / 200) ** 2)),
        "lateral": np.linspace(0, 1, WIDTH)[None],
    }
    assert find_content_box((create_skin(color) * gains[lighting][..., None]).astype(np.uint8)) == FULL_BOX


@pytest.mark.parametrize("shape", [(1, 1), (1, 300), (300, 2), (16, 16), (200, 300)])
@pytest.mark.parametrize("level", [0, 30, 255])
def test_constant_image_is_not_cropped(shape, level):
    assert find_content_box(np.full((*shape, 3), level, np.uint8)) == (0, 0, *shape)


def test_box_is_nonempty_and_within_random_images():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = tuple(rng.integers(16, 120, 2))
        rgb = create_skin(shape=shape)
        rgb[compute_distances(rng.uniform(0.2, 0.8, 2) * shape, shape) > rng.uniform(0.2, 0.7) * max(shape)] = 0
        rgb[: rng.integers(shape[0] // 2)] = 0
        top, left, bottom, right = find_content_box(rgb)
        assert 0 <= top < bottom <= shape[0]
        assert 0 <= left < right <= shape[1]


def test_box_consists_of_python_integers():
    rgb = create_skin()
    rgb[compute_distances() > 140] = FRAME_COLOR
    assert {type(value) for value in find_content_box(rgb)} == {int}
