import pytest
import torch
import torch.distributed as dist
from compiled import Compiled
from numerics import DEVICE, randn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(DEVICE, (1,))
    dist.destroy_process_group()


def test_sdpa_on_dtensors_is_left_to_inductor(mesh):
    def attend(x):
        with sdpa_kernel(SDPBackend.MATH):  # DTensor cannot shard the CPU's own kernel.
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    x, backend = randn(1, 2, 9, 16), Compiled()
    result = torch.compile(attend, backend=backend)(distribute_tensor(x, mesh, [Shard(1)]))
    torch.testing.assert_close(result.to_local(), attend(x))
    assert not backend.report.fused and "DTensor" in backend.reasons
