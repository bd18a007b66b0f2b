"""SVI over several processes, on `torch.distributed`."""

from pyro_amp.distributed.rows import shard
from pyro_amp.distributed.svi import DistributedSVI

__all__ = ["DistributedSVI", "shard"]
