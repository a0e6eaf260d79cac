import pytest
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import MaternKernel

from tests.gp import models as m
from tests.gp.models import assert_close, grid, moments, snapshot
from torch_spahm import gp
from torch_spahm.errors import InputError

X = grid(0.1, 5.9, 31)


class Raised(m.SGPR):
    """Its level and its kernel's nu are neither parameters nor buffers."""

    def __init__(self, low=0, level=1.0, nu=2.5):
        kernel = MaternKernel(nu).double()
        super().__init__(*m.rows(low, low + 3), grid(low, low + 3, 8), kernel)
        self.level = level
        self.eval()

    def forward(self, x):
        return MultivariateNormal(self.trend(x) + self.level, self.sparse(x))


@pytest.mark.parametrize("options", [{"level": 3.0}, {"nu": 1.5}])
def test_a_model_with_other_constants_is_refused_everywhere(options, tmp_path):
    other, fused = Raised(3, **options), gp.fuse_models([Raised()])
    fused.save(tmp_path / "fused")
    before = snapshot(other)
    with pytest.raises(InputError, match=r"Client 1: .*register_buffer"):
        gp.fuse_models([Raised(), other])
    with pytest.raises(InputError, match="register_buffer"):
        gp.FusedGP.load(tmp_path / "fused", like=other)
    with pytest.raises(InputError, match="register_buffer"):
        fused.apply_to(other)
    assert snapshot(other) == before


@pytest.mark.parametrize(("mode", "steps"), [("paper", 0), ("posterior", 0), ("exact", 1)])
def test_models_with_the_same_constants_fuse_in_any_dtype(mode, steps):
    models = [Raised(), Raised(3).float()]
    models[1].base.lengthscale = 1.2
    clients = [gp.GPClient(model) for model in models]
    result = gp.run_rounds(gp.GPAggregator(mode, refinement_rounds=steps, like=models[0]), clients)
    fused = clients[1].predictor(result)
    fused.apply_to(models[1])
    assert_close(fused.predict(X).mean, m.curve(X), 0.35)
    assert_close(moments(models[1](X.float())), moments(fused.predict(X)), 1e-4)


def test_a_custom_model_among_plain_ones_is_named_as_the_odd_one():
    with pytest.raises(InputError, match="Client 1: Expected the prior ConstantMean"):
        gp.fuse_models([m.sgpr(), Raised()])


def test_forward_may_use_and_keep_plain_tensors():
    class Projected(m.SVGP):
        def forward(self, x):
            self.features = x @ self.projection
            return super().forward(self.features)

    model = Projected(grid(0, 3, 7))
    model.projection = torch.tensor([[1.2]], dtype=torch.float64)
    m.train_exactly(model, *m.rows(0, 3)).float()
    model.projection = model.projection.float()
    expected = moments(model(X.float()))
    assert_close(moments(gp.fuse_models([model]).predict(X)), expected, 5e-3)
    gp.set_inducing_points(model, grid(-0.5, 3.5, 17))
    assert_close(moments(model(X.float()))[:, :15], expected[:, :15], 5e-3)
