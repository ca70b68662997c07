"""Each form of parallelism follows the loss of the whole model on PyTorch's CPU."""

import copy
import subprocess
import threading

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed._composable import checkpoint
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

STEPS, BATCH, LENGTH, WIDTH, HEAD, WORDS = 20, 12, 4, 24, 2, 13


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in "qkvo")

    def forward(self, x):
        heads = (f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention, self.mlp = Attention(), feed_forward()

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def network(*middle):
    torch.manual_seed(0)
    layers = [make() for make in middle or (Block, Block)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS))


def batch(step):
    words = torch.randint(WORDS, (BATCH, LENGTH), generator=torch.Generator().manual_seed(step))
    return words, (words * 5 + 1) % WORDS


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def descent(model):
    """Unlike Adam, it shows a gradient that is wrong by a factor."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def train(model, optimizer, steps=range(STEPS), *, share=(0, 1), device=None, after=lambda: None):
    """The losses of this rank's share of each batch."""
    losses = []
    for step in steps:
        x, y = (t.chunk(share[1])[share[0]].to(device or common.device) for t in batch(step))
        (loss := loss_of(model(x), y)).backward()
        after()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def follows(losses, whole, optimizer=descent, bound=2e-5):
    expected = train(whole, optimizer(whole), device="cpu")
    assert expected[-1] < expected[0] / 2
    common.close(torch.tensor(losses), torch.tensor(expected), atol=bound, rtol=0)


def mean_over_ranks(losses):
    dist.all_reduce(total := torch.tensor(losses))
    return (total / dist.get_world_size()).tolist()


def everyone():
    return dist.get_rank(), dist.get_world_size()


def on_the_device(model):
    assert {x.device.type for x in model.parameters()} == {common.device.type}
    return model


def sync_batch_norm():
    """Ranks with batches of different sizes normalise as one process does the whole."""
    (rank, size), generator = everyone(), torch.Generator().manual_seed(0)
    x, g = (torch.randn(size * (size + 1) // 2, 3, 4, 5, generator=generator) for _ in "xg")
    for affine in (True, False):
        whole, given = nn.BatchNorm2d(3, affine=affine), (x * 2 + 5).requires_grad_()
        for parameter in whole.parameters():
            parameter.data.normal_(generator=generator)
        layer = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole)).to(common.device)
        (expected := whole(given)).backward(g)
        own = slice(rank * (rank + 1) // 2, (rank + 1) * (rank + 2) // 2)
        part = given.detach()[own].to(common.device).requires_grad_()
        (y := layer(part)).backward(g[own].to(common.device))
        common.close(y, expected[own])
        common.close(part.grad, given.grad[own])
        common.close(layer.state_dict()["running_mean"], whole.running_mean)
        common.close(layer.state_dict()["running_var"], whole.running_var)
        for ours, theirs in zip(layer.parameters(), whole.parameters(), strict=True):
            dist.all_reduce(ours.grad)
            common.close(ours.grad, theirs.grad, atol=1e-4, rtol=0)


def ddp():
    with common.on_its_path():
        index = torch.accelerator.current_device_index()
        model = DistributedDataParallel(network().to(common.device), [index], bucket_cap_mb=0.01)
        losses = train(on_the_device(model), descent(model), share=everyone())
    follows(mean_over_ranks(losses), network())


def ddp_with_its_options():
    model = network().to(common.device)
    model.unused = nn.Identity()
    model.unused.weight = nn.Parameter(torch.ones(2, device=common.device))
    model = DistributedDataParallel(
        model, find_unused_parameters=True, gradient_as_bucket_view=True
    )
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    follows(mean_over_ranks(train(model, descent(model), share=everyone())), network())


def compiled():
    model = torch.compile(DistributedDataParallel(network(Block).to(common.device)))
    follows(mean_over_ranks(train(model, descent(model), share=everyone())), network(Block))

    @torch.compile(fullgraph=True)
    def total(x):
        dist.all_reduce(x := x * 2)
        return x + 1

    assert total(torch.ones(2, device=common.device)).tolist() == [2 * everyone()[1] + 1] * 2


def sharded(model, **how):
    for module in (*model[1:-1], model):
        fully_shard(module, **how)
    assert all(isinstance(x, DTensor) for x in model.parameters())
    return on_the_device(model)


def fsdp():
    with common.on_its_path():
        model = sharded(network().to(common.device))
        losses = train(model, descent(model), share=everyone())
    follows(mean_over_ranks(losses), network())


def fsdp_from_a_checkpoint():
    """Halfway, a model that is sharded in another way takes over."""

    def adam(model):
        return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)

    optimizer = adam(model := sharded(network().to(common.device)))
    losses = train(model, optimizer, range(10), share=everyone())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.async_save(state, checkpoint_id=common.folder / "saved").result()

    shape = 2, dist.get_world_size() // 2
    mesh = init_device_mesh(common.device.type, shape, mesh_dim_names=("copies", "shards"))
    optimizer = adam(model := sharded(network(), mesh=mesh))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=common.folder / "saved")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    losses += train(model, optimizer, range(10, STEPS), share=everyone())
    follows(mean_over_ranks(losses), network(), adam)


def fsdp_as_large_models_use_it():
    """Made without memory, in mixed precision, with checkpointing and clipped gradients."""
    with torch.device("meta"):
        model = network()
    for block in model[1:-1]:
        checkpoint(block)
    for module in (*model[1:-1], model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.to_empty(device=common.device)
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    (whole := network()).load_state_dict(
        {name: x.full_tensor() for name, x in model.state_dict().items()}
    )
    assert len(set(whole[0].weight.flatten().tolist())) == WORDS * WIDTH  # no two shards alike

    def clip():
        assert 0 < nn.utils.clip_grad_norm_(model.parameters(), 100).full_tensor() < 100

    losses = train(on_the_device(model), descent(model), share=everyone(), after=clip)
    follows(mean_over_ranks(losses), whole, bound=0.03)


def ddp_with_a_sharded_optimizer_and_uneven_inputs():
    model = DistributedDataParallel(network().to(common.device), static_graph=True)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.5)
    follows(mean_over_ranks(train(model, optimizer, share=everyone())), network())

    layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model = DistributedDataParallel(layers.to(common.device))
    with model.join():
        optimizer = descent(model)
        for _ in range(dist.get_rank() + 1):
            model(torch.randn(3, 2, device=common.device)).square().sum().backward()
            optimizer.step()
    dist.all_gather_object(weights := [None] * everyone()[1], layers[1].weight.tolist())
    assert weights[0] == weights[-1] != [1, 1]


def split_blocks(model, mesh, layout):
    """Between the layers, activations have this layout."""
    plan = {
        "0": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=layout),
        "3": tp.ColwiseParallel(input_layouts=layout, output_layouts=Replicate()),
    }
    tp.parallelize_module(model, mesh, plan)
    plan = {
        "attention": tp.PrepareModuleInput(input_layouts=layout, desired_input_layouts=Replicate()),
        **{f"attention.{name}": tp.ColwiseParallel() for name in "qkv"},
        "attention.out": tp.RowwiseParallel(output_layouts=layout),
        "mlp.0": tp.ColwiseParallel(input_layouts=layout),
        "mlp.2": tp.RowwiseParallel(output_layouts=layout),
    }
    if layout.is_shard():
        plan |= {"first": tp.SequenceParallel(), "second": tp.SequenceParallel()}
    for block in model[1:-1]:
        tp.parallelize_module(block, mesh, plan)
    assert model[1].mlp[0].weight.to_local().shape == (2 * WIDTH // mesh.size(), WIDTH)
    return on_the_device(model)


def over_tensors(layout):
    with common.on_its_path():
        mesh = init_device_mesh(common.device.type, (dist.get_world_size(),))
        model = split_blocks(network().to(common.device), mesh, layout)
        # PyTorch's foreach ops refuse a mixture of plain and distributed tensors.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, foreach=False)
        follows(train(model, optimizer), network())


def tensor_parallel():
    over_tensors(Replicate())


def sequence_parallel():
    over_tensors(Shard(1))


def fsdp_with_sequence_parallel():
    mesh = init_device_mesh(common.device.type, (2, 2), mesh_dim_names=("data", "tensor"))
    model = split_blocks(network().to(common.device), mesh["tensor"], Shard(1))
    model = sharded(model, mesh=mesh["data"])
    losses = train(model, descent(model), share=(mesh["data"].get_local_rank(), 2))
    follows(mean_over_ranks(losses), network())


def pipeline(kind):
    rank, size = everyone()
    layers = torch.arange(len(whole := network())).tensor_split(size)[rank]
    part = on_the_device(
        nn.Sequential(*(copy.deepcopy(whole[n]) for n in layers)).to(common.device)
    )
    stage = pipelining.PipelineStage(part, rank, size, next(part.parameters()).device)
    run_schedule(kind(stage, 4, loss_of), part, whole)


def run_schedule(schedule, part, whole):
    optimizer, losses = descent(part), []
    is_first, is_last = dist.get_rank() == 0, dist.get_rank() == dist.get_world_size() - 1
    with common.on_its_path():
        for step in range(STEPS):
            x, y = (t.to(common.device) for t in batch(step))
            if is_last:
                schedule.step(target=y, losses=(found := []))
                losses.append(torch.stack(found).mean().item())
            else:
                schedule.step(*[x] * is_first)
            optimizer.step()
            optimizer.zero_grad()
    if is_last:
        follows(losses, whole)


def gpipe():
    pipeline(pipelining.ScheduleGPipe)


def one_forward_one_backward():
    pipeline(pipelining.Schedule1F1B)


def interleaved_pipeline():
    rank, size = everyone()
    whole, place = network(*[Block] * (2 * size - 2)), torch.empty(0, device=common.device).device
    parts = nn.ModuleList(copy.deepcopy(whole[n]) for n in (rank, rank + size)).to(place)
    stages = [
        pipelining.PipelineStage(part, rank + n * size, 2 * size, place)
        for n, part in enumerate(parts)
    ]
    schedule = pipelining.ScheduleInterleaved1F1B(stages, 4, loss_of)
    run_schedule(schedule, parts, whole)


class Experts(nn.Module):
    """Each token goes to the expert that its router likes best."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, dist.get_world_size())
        self.experts = nn.ModuleList(feed_forward() for _ in range(dist.get_world_size()))

    def answers(self, tokens, chosen):
        return torch.stack([f(tokens) for f in self.experts])[chosen, torch.arange(len(tokens))]

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weight, chosen = self.router(tokens).softmax(-1).max(-1)
        return x + (self.answers(tokens, chosen) * weight[:, None]).view_as(x)


class SpreadExperts(Experts):
    """A rank keeps one expert, and tokens travel to it and back."""

    def __init__(self):
        super().__init__()
        self.experts, self.loads = self.experts[dist.get_rank()], set()

    def answers(self, tokens, chosen):
        order, world = chosen.argsort(), dist.group.WORLD
        leaving = F.one_hot(chosen, world.size()).sum(0)
        dist.all_to_all_single(arriving := torch.empty_like(leaving), leaving)
        leaving, arriving = leaving.tolist(), arriving.tolist()
        self.loads.add(sum(arriving))
        guests = all_to_all_single_autograd(tokens[order], arriving, leaving, world)
        answers = all_to_all_single_autograd(self.experts(guests), leaving, arriving, world)
        return answers[order.argsort()]


def mixture_of_experts():
    model = on_the_device(network(Block, SpreadExperts).to(common.device))

    def average_gradients():
        for name, x in model.named_parameters():
            if ".experts." in name:
                x.grad /= dist.get_world_size()
            else:
                dist.all_reduce(x.grad, dist.ReduceOp.AVG)

    with common.on_its_path():
        losses = train(model, descent(model), share=everyone(), after=average_gradients)
    assert len(model[2].loads) > 1
    follows(mean_over_ranks(losses), network(Block, Experts))


def only_on_the_cpu():
    """The device is registered, and nothing may turn to it."""
    for wrap in (DistributedDataParallel, fully_shard):
        model = wrap(network())
        losses = train(model, descent(model), share=everyone(), device="cpu")
        assert {x.device.type for x in model.parameters()} == {"cpu"}
        follows(mean_over_ranks(losses), network())
    dist.barrier()
    assert torch.accelerator.max_memory_allocated() == 0
    assert not {"watchdog", "collectives"} & {thread.name for thread in threading.enumerate()}


def until_the_link_is_cut():
    model = DistributedDataParallel(network().to(common.device))
    train(model, optimizer := descent(model), range(3), share=everyone())
    common.meet("trained")
    if dist.get_rank() == 0:
        subprocess.run(common.job["cut"], check=True)
    common.meet("cut")
    train(model, optimizer, share=everyone())
