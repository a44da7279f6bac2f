import pytest

from tests.metrics.blocks import make_skewed_weights


@pytest.fixture(params=["unweighted", "weighted"])
def weights(request):
    return make_skewed_weights() if request.param == "weighted" else None
