from tests.classification.conftest import leaves, no_pictures  # noqa: F401
