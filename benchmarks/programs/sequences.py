"""Models that loop over time."""

from functools import partial

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import TraceEnum_ELBO
from pyro.infer.autoguide import AutoDelta, AutoDiagonalNormal
from pyro.ops.indexing import Vindex
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.programs.base import Program

PARALLEL = {"enumerate": "parallel"}


def _songs(size):
    """Padded piano rolls, longest first, and their lengths."""
    count, steps, notes = 4 * size, 3 * size + 1, 5 * size
    lengths = torch.linspace(steps - 1, steps // 2, count).long()
    return (torch.rand(count, steps, notes) < 0.2).float(), lengths


def _point_estimates(model):
    return AutoDelta(poutine.block(model, expose_fn=lambda msg: msg["name"].startswith("p_")))


def ragged_hmm(size):
    states = 2 * size

    def model(songs, lengths):
        count, steps, notes = songs.shape
        assert lengths.shape == (count,)
        assert lengths.max() <= steps
        p_move = pyro.sample("p_move", dist.Dirichlet(0.8 * torch.eye(states) + 0.2).to_event(1))
        p_note = pyro.sample("p_note", dist.Beta(0.2, 0.8).expand([states, notes]).to_event(2))
        note_plate = pyro.plate("notes", notes, dim=-1)
        with pyro.plate("songs", count, dim=-2) as batch:
            lengths, state = lengths[batch], 0
            for t in pyro.markov(range(lengths.max())):
                with poutine.mask(mask=(t < lengths).unsqueeze(-1)):
                    state = pyro.sample(f"z_{t}", dist.Categorical(p_move[state]), infer=PARALLEL)
                    with note_plate:
                        played = dist.Bernoulli(p_note[state.squeeze(-1)])
                        pyro.sample(f"y_{t}", played, obs=songs[batch, t])

    loss = partial(TraceEnum_ELBO, max_plate_nesting=2)
    return Program(model, _point_estimates(model), _songs(size), loss)


def factorial_hmm(size):
    states = 2 + size // 4

    def model(songs, lengths):
        count, steps, notes = map(int, songs.shape)
        sticky = dist.Dirichlet(0.8 * torch.eye(states) + 0.2).to_event(1)
        p_key, p_chord = pyro.sample("p_key", sticky), pyro.sample("p_chord", sticky)
        prior = dist.Beta(0.2, 0.8).expand([states, states, 2, notes]).to_event(4)
        p_note = pyro.sample("p_note", prior)
        note_plate = pyro.plate("notes", notes, dim=-1)
        with pyro.plate("songs", count, subsample_size=count // 2, dim=-2) as batch:
            key = chord = torch.tensor(0)
            last = torch.zeros(len(batch), notes)
            for t in pyro.markov(range(steps)):
                with poutine.mask(mask=(t < lengths[batch]).unsqueeze(-1)):
                    key = pyro.sample(f"key_{t}", dist.Categorical(p_key[key]), infer=PARALLEL)
                    chord = pyro.sample(f"c_{t}", dist.Categorical(p_chord[chord]), infer=PARALLEL)
                    with note_plate as note:
                        probs = Vindex(p_note)[key, chord, last.long(), note]
                        last = pyro.sample(f"y_{t}", dist.Bernoulli(probs), obs=songs[batch, t])

    loss = partial(TraceEnum_ELBO, max_plate_nesting=2)
    return Program(model, _point_estimates(model), _songs(size), loss)


class DeepMarkov(nn.Module):
    def __init__(self, notes, latent, hidden):
        super().__init__()
        self.emit = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, notes))
        self.move = nn.Sequential(
            nn.Linear(latent, hidden), nn.ReLU(), nn.Linear(hidden, 3 * latent)
        )
        self.rnn = nn.RNN(notes, hidden, nonlinearity="relu", batch_first=True)
        self.lift, self.combine = nn.Linear(latent, hidden), nn.Linear(hidden, 2 * latent)
        self.z_0, self.h_0 = nn.Parameter(torch.zeros(latent)), nn.Parameter(torch.zeros(hidden))

    def model(self, songs, lengths, annealing=1.0):
        pyro.module("dmm", self)
        z = self.z_0.expand(len(songs), -1)
        with pyro.plate("songs", len(songs)):
            for t in pyro.markov(range(songs.size(1))):
                is_live = (t < lengths).unsqueeze(-1)
                gate, proposal, spread = self.move(z).chunk(3, -1)
                loc = (1 - gate.sigmoid()) * z + gate.sigmoid() * proposal
                prior = dist.Normal(loc, nn.functional.softplus(spread))
                with poutine.scale(scale=annealing):
                    z = pyro.sample(f"z_{t}", prior.mask(is_live).to_event(1))
                played = dist.Bernoulli(self.emit(z).sigmoid()).mask(is_live).to_event(1)
                pyro.sample(f"y_{t}", played, obs=songs[:, t])

    def guide(self, songs, lengths, annealing=1.0):
        pyro.module("dmm", self)
        start = self.h_0.expand(1, len(songs), -1).contiguous()
        packed = pack_padded_sequence(_reversed(songs, lengths), lengths.cpu(), batch_first=True)
        summary, _ = pad_packed_sequence(
            self.rnn(packed, start)[0], batch_first=True, total_length=songs.size(1)
        )
        summary, z = _reversed(summary, lengths), self.z_0.expand(len(songs), -1)
        with pyro.plate("songs", len(songs)):
            for t in pyro.markov(range(songs.size(1))):
                loc, spread = self.combine((self.lift(z).tanh() + summary[:, t]) / 2).chunk(2, -1)
                posterior = dist.Normal(loc, nn.functional.softplus(spread))
                assert posterior.batch_shape == z.shape
                with poutine.scale(scale=annealing):
                    is_live = (t < lengths).unsqueeze(-1)
                    z = pyro.sample(f"z_{t}", posterior.mask(is_live).to_event(1))


def _reversed(batch, lengths):
    result = torch.zeros_like(batch)
    for row in range(batch.size(0)):
        length = lengths[row]
        result[row, :length] = batch[row].index_select(0, torch.arange(length - 1, -1, -1))
    return result


def deep_markov(size):
    net = DeepMarkov(notes=5 * size, latent=2 * size, hidden=6 * size)
    return Program(net.model, net.guide, (*_songs(size), 0.5))


def capture_recapture(size):
    def model(captures, sex):
        animals, years = captures.shape
        survival = [pyro.sample(name, dist.Uniform(0.0, 1.0)) for name in ("p_male", "p_female")]
        survival = sex * survival[0] + (1 - sex) * survival[1]
        p_capture = pyro.sample("p_capture", dist.Uniform(0.0, 1.0))
        with pyro.plate("animals", animals, dim=-1):
            alive, is_marked = torch.ones(animals), torch.zeros(animals).bool()
            for t in pyro.markov(range(years)):
                with poutine.mask(mask=is_marked):
                    chance = is_marked.float() * survival * alive + (1 - is_marked.float())
                    alive = pyro.sample(f"z_{t}", dist.Bernoulli(chance), infer=PARALLEL)
                    pyro.sample(f"y_{t}", dist.Bernoulli(p_capture * alive), obs=captures[:, t])
                is_marked |= captures[:, t].bool()

    animals, years = 36 * size, 2 + size
    data = (torch.rand(animals, years) < 0.4).float(), (torch.rand(animals) < 0.5).float()
    guide = AutoDiagonalNormal(poutine.block(model, expose=["p_male", "p_female", "p_capture"]))
    loss = partial(
        TraceEnum_ELBO, max_plate_nesting=1, num_particles=2 * size, vectorize_particles=True
    )
    return Program(model, guide, data, loss)
