from pathlib import Path
from pkgutil import resolve_name

import pytest

from dermprep.pipeline import open_store, store_status
from dermprep.pipeline.images.synthetic import write_lesions
from dermprep.pipeline.outputs.registry import BUILT_IN, ChannelFunction, LazyFunction
from dermprep.pipeline.outputs.spec import Output


@pytest.fixture
def declare_output_after_build(build_store, monkeypatch):
    write_lesions(Path("data"), 2, height=48, width=64)
    build_store()
    compute = ChannelFunction(lambda rgb: rgb[..., 0].astype("float32"), ())
    monkeypatch.setitem(BUILT_IN, "red", Output(name="red", title="Red", version=1, compute=compute, needs=("rgb",)))


@pytest.mark.parametrize("name", BUILT_IN)
def test_lazy_references_resolve(name):
    output = BUILT_IN[name]
    for function in (getattr(output.compute, "function", output.compute), *vars(output).values()):
        if isinstance(function, LazyFunction):
            assert callable(resolve_name(f"dermprep.pipeline.{function.reference}"))


def test_new_built_in_output_leaves_existing_store_ready(declare_output_after_build, build_store):
    assert (store_status("store.zarr")["ready"], build_store().built) == (2, 0)


def test_new_built_in_output_can_be_added(declare_output_after_build, build_store):
    assert build_store(outputs="red").built == 2
    store = open_store("store.zarr")
    assert (store.read("red", 0) == store.read("rgb", 0)[0]).all()
