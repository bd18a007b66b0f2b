"""Telling whether two sets of draws have the same distribution."""

import torch
from scipy import stats


def smallest_p_value(ours, theirs):
    """Of two-sample tests on each site's first and last element, and on a sum over all sites."""
    columns = []
    for draws in (ours, theirs):
        flat = [draws[name].reshape(len(draws[name]), -1).double() for name in sorted(ours)]
        ends = torch.cat([site[:, [0, -1]] for site in flat if site.numel()], 1).detach()
        columns.append(torch.cat([ends, ends.sum(1, keepdim=True)], 1).float().numpy().round(4))
    return stats.ks_2samp(*columns, method="asymp").pvalue.min()
