from tests.pipeline.conftest import pipeline, problem, save  # noqa: F401
from tests.recipes.conftest import recipe  # noqa: F401
