"""Split cells, with their data and parameters, over processes.

Runs unchanged as `python sharded.py` and as `torchrun --nproc-per-node 2 sharded.py`.
"""

import os

import pyro
import pyro.distributions as dist
import torch
import torch.distributed as td
from pyro.infer.autoguide import AutoNormal

from pyro_amp import SVI, AmpTraceELBO
from pyro_amp.distributed import DistributedSVI, shard
from pyro_amp.optim import Adam


def model(counts):
    one = counts.new_ones(())
    rate = pyro.sample("rate", dist.Gamma(2 * one, one / 2).expand([counts.shape[1]]).to_event(1))
    with pyro.plate("cells", len(counts)):
        depth = pyro.sample("depth", dist.Gamma(20 * one, 20 * one))
        pyro.sample("counts", dist.Poisson(depth[:, None] * rate).to_event(1), obs=counts)


if "RANK" in os.environ:  # Started by torchrun.
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    td.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
rank, ranks = (td.get_rank(), td.get_world_size()) if td.is_initialized() else (0, 1)

pyro.set_rng_seed(0)
true_rate = torch.linspace(1, 5, 5)
counts = torch.poisson(dist.Gamma(20.0, 20.0).sample((1001, 1)) * true_rate)

svi = DistributedSVI(
    model, AutoNormal(model), Adam({"lr": 0.03}), AmpTraceELBO(), shard_plate="cells"
)
svi.fit(400, (shard(counts),))
svi.save("sharded.pt")
if td.is_initialized():
    td.destroy_process_group()

if rank == 0:  # The file holds one whole posterior, which a single process can load.
    pyro.clear_param_store()
    guide = AutoNormal(model)
    whole = SVI(model, guide, Adam({}), AmpTraceELBO())
    whole.load("sharded.pt")
    loss = whole.evaluate_loss(counts)
    median = guide.median()
    print(f"{ranks} rank(s): loss {loss:.0f}, depths for {len(median['depth'])} cells")
    print("rates:", median["rate"].numpy().round(2), "true:", true_rate.numpy())
    torch.testing.assert_close(median["rate"], true_rate, rtol=0.15, atol=0)
