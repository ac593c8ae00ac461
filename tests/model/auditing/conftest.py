from tests.pipeline.store.helpers import store_copy, template_store  # noqa: F401
