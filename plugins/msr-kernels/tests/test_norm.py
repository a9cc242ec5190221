import pytest
import torch
import torch.nn.functional as F

from msr_kernels.norm import rms_norm


@pytest.mark.parametrize("shape", [(64,), (3, 1, 2048), (0, 32), (5, 24)])
def test_the_norm_is_torchs_whatever_the_width_and_strides(shape):
    seeded = torch.Generator().manual_seed(0)
    weight, wide = torch.randn(shape[-1], generator=seeded), torch.randn(*shape, 2, generator=seeded) / 100
    for x in (wide[..., 0], wide[..., 1].contiguous()):
        torch.testing.assert_close(rms_norm(weight, 1e-4)(x), F.rms_norm(x, weight.shape, weight, 1e-4))


def test_another_width_is_refused():
    with pytest.raises(RuntimeError, match="normalized_shape"):
        rms_norm(torch.ones(32), 1e-6)(torch.ones(2, 16))
