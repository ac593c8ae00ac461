import pytest

from dermprep.model.recipes import get_recipe, resolve_recipe


@pytest.mark.parametrize(
    ("hardware_type", "store_size", "expected"), [("float32", 256, 160), ("cuda", 256, 256), ("float32", 100, 128)]
)
def test_input_size_depends_on_hardware_and_store_size(hardware_type, store_size, expected):
    assert resolve_recipe(get_recipe("default"), hardware_type, store_size, 2000).input_size == expected


def test_cuda_gets_more_epochs_than_cpu():
    cpu, cuda = (resolve_recipe(get_recipe("default"), name, 256, 2000) for name in ("float32", "cuda"))
    assert cpu.epochs < cuda.epochs
