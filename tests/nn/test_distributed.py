"""Two processes that train one model, over Gloo on the loopback interface."""

import copy
import os
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import tensorspecs as ts

pytestmark = pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="needs Linux")

ACTION = ts.Composite(move=ts.Categorical(3), arm=ts.Bounded(-1, 1, (2,)))
MASK = {"move": [True, False, True]}
TARGET = {"move": torch.tensor(2), "arm": torch.tensor([0.5, 1.0])}
DATA = torch.linspace(0, 1, 32).view(16, 2) ** torch.tensor([1, 3]) * torch.tensor([1, 50])


class Policy(nn.Module):
    def __init__(self, action_spec=ACTION):
        super().__init__()
        torch.manual_seed(0)
        self.norm = ts.nn.Normalize(ts.Unbounded(2), mode="quantile")
        self.trunk, self.head = nn.Linear(2, 4), ts.nn.Head(action_spec, 4, std="param")

    def forward(self, obs):
        return self.head(self.trunk(self.norm(obs)), MASK)


class KeyedPolicy(Policy):
    """Makes the distribution itself, from params by key."""

    def forward(self, obs):
        logits, loc = self.head.linear(self.trunk(self.norm(obs))).split([3, 2], -1)
        return ts.distribution(
            ACTION, {"move": logits, "arm": (loc, self.head.log_scale * 1)}, MASK
        )


def shard(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    if type(model) is Policy:
        fully_shard(model.head, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


WRAPPERS = {
    "DDP": DistributedDataParallel,
    "DDP that finds unused": lambda m: DistributedDataParallel(m, find_unused_parameters=True),
    "DDP with a static graph": lambda m: DistributedDataParallel(m, static_graph=True),
    "FSDP2": shard,
    "FSDP2 that casts its output": lambda m: shard(
        m, mp_policy=MixedPrecisionPolicy(output_dtype=torch.float32)
    ),
}


def train(model, wrapped, obs):
    """The weights after two steps."""
    optimizer = torch.optim.SGD(wrapped.parameters(), 0.01)
    for batch in obs.chunk(2):
        model.norm.update(batch)
        optimizer.zero_grad()
        (-wrapped(batch).log_prob(TARGET).mean()).backward()
        optimizer.step()
    weights = model.state_dict().items()
    return {key: x.full_tensor() if hasattr(x, "full_tensor") else x.clone() for key, x in weights}


def run_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    found, models = {}, []
    for name, wrap in WRAPPERS.items():
        for kind in (Policy, KeyedPolicy):
            model = kind()
            models.append(wrap(model))
            found[name, kind.__name__] = train(model, models[-1], DATA[rank::2])
    pooled, alone = (ts.nn.Normalize(ts.Unbounded(2), sync=sync) for sync in (True, False))
    pooled.update(DATA[: 5 * rank])
    alone.update(DATA[: 5 * rank])
    found["counts"] = [norm.stats_of().count[0].item() for norm in (pooled, alone)]
    torch.save(found, f"{folder}/{rank}")
    dist.barrier()
    os._exit(0)  # freeing a model can hang: it holds the GIL, for which a thread of Gloo waits


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.start_processes(run_rank, (folder,), 2, start_method="fork")
    return [torch.load(folder / rank) for rank in "01"]


@pytest.mark.parametrize(
    "wrapper",
    [
        pytest.param(name, marks=pytest.mark.needs("FSDP2 on Gloo")) if "FSDP2" in name else name
        for name in WRAPPERS
    ],
)
@pytest.mark.parametrize("kind", ["Policy", "KeyedPolicy"])
def test_both_ranks_end_as_one_process_does_on_all_the_data(ranks, wrapper, kind):
    first, second = (found[wrapper, kind] for found in ranks)
    model = Policy()
    untrained = copy.deepcopy(model.head.log_scale)
    expected = train(model, model, DATA)
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, expected)
    assert (expected["head.log_scale"] != untrained).all()
    assert_close(first["norm.leaves.0.mean"], DATA.double().mean(0))


def test_a_rank_without_data_takes_part_unless_the_module_does_not_sync(ranks):
    assert [found["counts"] for found in ranks] == [[5, 0], [5, 5]]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_on_another_device(tmp_path):
    trained, fresh = Policy(ACTION.to("cuda:11")), Policy()
    trained.norm.clip = 0.5
    train(trained, trained, DATA)
    dcp.save(trained.state_dict(), checkpoint_id=tmp_path)
    weights = fresh.state_dict()
    dcp.load(weights, checkpoint_id=tmp_path)
    fresh.load_state_dict(weights)
    assert torch.equal(fresh(DATA).mode["arm"], trained(DATA).mode["arm"])
