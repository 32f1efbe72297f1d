import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.rules import pooling
from ctmc_jax._ensemble.softmax import read_outputs


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # of float32's constants
def test_a_subnormal_probability_leaves_the_derivative_of_a_product_finite():
    """A CPU keeps float16's subnormal numbers, as a GPU keeps float32's."""
    layout = Layout.of(np.array([2, 2]), np.int32([0, 1, 0, 1]))

    def product(probs):
        outputs = read_outputs(layout, Evidence(probs=[probs]))
        return pooling._prod(outputs).logarithm()

    probs = np.float16([[1, 1e-7, 0.5, 0.5]])
    assert probs[0, 1] > 0
    assert np.isfinite(jax.jit(jax.jacfwd(product))(jnp.asarray(probs))).all()
