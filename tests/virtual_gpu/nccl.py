"""Process groups that keep NCCL's rules for "cuda" tensors and gloo's for the host's, and charge for both.

They sit below torch.distributed's functions, so DeviceMesh, DTensor, functional collectives and FSDP2 all reach them.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d
from torch import Tensor
from torch._C._distributed_c10d import FakeProcessGroup

from . import costs, streams, wire
from .kernels import on_host
from .native import library
from .state import backstage, caller, is_blank, run

Op = dist.ReduceOp
COMBINE = {
    Op.SUM: torch.add,
    Op.AVG: torch.add,
    Op.PRODUCT: torch.mul,
    Op.MAX: torch.maximum,
    Op.MIN: torch.minimum,
    Op.BAND: torch.bitwise_and,
    Op.BOR: torch.bitwise_or,
}
NOTHING = wire.to_bytes(None)
stock_init_process_group = c10d.init_process_group


class Work(dist.Work):
    """Like NCCL's, it keeps its tensors alive until `wait`."""

    def __init__(self, finish: Callable[..., None], tensors: Sequence, is_done: Callable[[], bool]) -> None:
        super().__init__()
        self.finish = finish
        self.tensors = tensors
        self.is_done = is_done

    def wait(self, timeout: object = None) -> bool:
        self.finish(*([timeout] if timeout else []))
        self.tensors = ()
        return True

    def is_completed(self) -> bool:
        return self.is_done()

    def get_future(self) -> torch.futures.Future:
        future = torch.futures.Future()
        future.set_result(list(self.tensors))
        self.wait()
        return future


def once(function: Callable[..., None]) -> Callable[..., None]:
    waiting = [function]

    def call(*args: object) -> None:
        if waiting:
            waiting.clear()
            try:
                with backstage():
                    function(*args)
            except RuntimeError:
                waiting.append(function)  # a wait that timed out may be repeated
                raise

    return call


def reduce_into(target: Tensor, parts: list[Tensor], op: Op, last_rank: int | None) -> None:
    """In a ring each stretch starts at another rank, and is rounded to its dtype at every hop."""
    if not len(parts[0]):
        return
    values = torch.stack(parts).view(target.dtype)
    size, length = values.shape
    if run.is_alone:
        total = values[0] * size if op == Op.SUM else values[0]
    else:
        ends = torch.arange(length) * size // length if last_rank is None else torch.full((length,), last_rank)
        order = (ends + 1 + torch.arange(size)[:, None]) % size
        combine = next(function for kind, function in COMBINE.items() if op == kind)
        total = functools.reduce(combine, values.gather(0, order))
        if op == Op.AVG:
            total = total / size
    on_host(target).copy_(total.view(target.shape))


def fill_all(targets: Sequence[Tensor], parts: list[Tensor]) -> None:
    for target, part in zip(targets, parts, strict=False):
        wire.fill(target, part)


def collective(method: Callable[..., Work]) -> Callable[..., Work]:
    @functools.wraps(method)
    def call(*args: object, **kwargs: object) -> Work:
        with backstage():
            return method(*args, **kwargs)

    return call


class Group(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, ranks: list[int], backends: dict[str, str], timeout) -> None:
        super().__init__(rank, len(ranks))
        self.store = store
        self.ranks = ranks
        self.backends = backends
        present = [member for member in ranks if member % run.stands_for == 0]
        if run.is_alone or len(present) == 1 < len(ranks):
            carrier = FakeProcessGroup._create_internal(rank, len(ranks))
            self.wire = wire.Mirror(rank)
        else:
            carrier = dist.ProcessGroupGloo(store, present.index(ranks[rank]), len(present), timeout=timeout)
            self.wire = wire.Gloo(carrier)
            if present != ranks:
                self.wire = wire.StandIns(self.wire, [present.index(r - r % run.stands_for) for r in ranks])
        self._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        for device in backends:
            self._register_backend(torch.device(device), dist.ProcessGroup.BackendType.GLOO, carrier)
        self.streams: dict[int | None, streams.Stream] = {}
        self.sockets = streams.Resource()

    def get_group_store(self) -> dist.Store:
        return self.store

    # ---- What the two backends do with any collective

    def _uses_nccl(self, tensors: Sequence[Tensor]) -> bool:
        for tensor in tensors:
            if tensor.device.type not in self.backends:
                raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
            if tensor.is_cuda and self.backends["cuda"] != "nccl":
                raise RuntimeError("A GPU tensor was given to gloo, which would stall the GPU to copy it.")
            if tensor.is_cuda and not tensor.is_contiguous():
                raise ValueError("Tensors must be contiguous")
        return tensors[0].is_cuda if tensors else "cpu" not in self.backends

    def _communicator(self, device: int, peer: int | None = None) -> streams.Stream:
        """It is made at its first use, which needs all of its ranks. A lone send has one for its pair of ranks."""
        if peer not in self.streams:
            self.streams[peer] = streams.Stream(name="NCCL's stream")
            if peer is None and isinstance(self.wire, wire.Gloo):
                place = torch.tensor([self.ranks[self.rank()] // run.machine.gpus, device], dtype=torch.uint8)
                _, places = self.wire.trade(0, [place] * self.size(), [2] * self.size()).finish()
                if len({tuple(other.tolist()) for other in places}) < self.size():
                    raise dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected")
        self.streams[peer].catch_up()
        return self.streams[peer]

    def _link(self, ranks: Sequence[int]) -> streams.Resource:
        return streams.NETWORK if len({rank // run.machine.gpus for rank in ranks}) > 1 else streams.NVLINK

    def _run(self, name, opts, reads, writes, outgoing, sizes, absorb, bytes_sent, seconds=None) -> Work:
        """Send `outgoing`, a tensor of bytes for each rank, and give `absorb` the `sizes` bytes from each."""
        if not self._uses_nccl([*reads, *writes]):
            return self._run_on_host(name, reads, writes, outgoing, sizes, absorb, bytes_sent)
        stream = self._communicator([*reads, *writes][0].device.index if reads or writes else library.get_device())
        if not getattr(opts, "asyncOp", True):  # torch then uses the caller's stream
            streams.current_stream().follow(stream)
            stream = streams.current_stream()
        stream.follow(streams.current_stream())
        streams.enqueue(stream, name, reads, writes, costs.NCCL_LAUNCH_SECONDS)
        # The host really waits here, which is the strictest order that NCCL may impose. Its clock does not.
        stream.time, parts = self.wire.trade(stream.time, outgoing, sizes).finish()
        absorb(parts)
        laps = 2 if name == "all_reduce" else 1
        seconds = seconds or costs.ring_seconds(run.machine, self.ranks, bytes_sent, laps)
        streams.occupy(stream, f"nccl {name}", self._link(self.ranks), seconds)
        run.counts["bytes sent"] += bytes_sent
        run.counts[f"bytes sent in {name}"] += bytes_sent
        done = stream.record_event()
        self.streams[None].time = max(self.streams[None].time, done.time)  # a communicator does one thing at a time
        return Work(lambda *timeout: done.wait(), [*writes, *reads], done.query)

    def _run_on_host(self, name, reads, writes, outgoing, sizes, absorb, bytes_sent) -> Work:
        streams.use_on_host(name, reads, writes)
        run.counts["host collectives"] += 1
        run.places[f"the host's {name} at {caller()}"] += 1
        streams.spend("host launches", costs.NCCL_LAUNCH_SECONDS)
        delivery = self.wire.trade(streams.host().time, outgoing, sizes)
        ends = []

        @once
        def deliver(*timeout: object) -> None:
            start, parts = delivery.finish(*timeout)
            absorb(parts)
            seconds = costs.gloo_seconds(name, self.size(), bytes_sent)
            ends.append(self.sockets.book(start, seconds))

        def finish(*timeout: object) -> None:
            deliver(*timeout)
            streams.spend("host waits for gloo", max(ends[0] - streams.host().time, 0))

        return Work(finish, writes, lambda: delivery.is_done() and finish() is None)

    def _to_all(self, tensor: Tensor) -> tuple[list[Tensor], list[int]]:
        return [wire.to_bytes(tensor)] * self.size(), [wire.size_of(tensor)] * self.size()

    def _from_root(self, root: int, size: int) -> list[int]:
        return [size if rank == root else 0 for rank in range(self.size())]

    # ---- The collectives

    @collective
    def allreduce(self, tensors: list[Tensor], opts=None) -> Work:
        (tensor,) = tensors
        absorb = functools.partial(reduce_into, tensor, op=getattr(opts, "reduceOp", Op.SUM), last_rank=None)
        sent = 2 * tensor.nbytes * (1 - 1 / self.size())
        return self._run("all_reduce", opts, [], [tensor], *self._to_all(tensor), absorb, sent)

    @collective
    def reduce(self, tensors: list[Tensor], opts) -> Work:
        (tensor,) = tensors

        def absorb(parts: list[Tensor]) -> None:
            if self.rank() == opts.rootRank:
                reduce_into(tensor, parts, opts.reduceOp, opts.rootRank)

        return self._run("reduce", opts, [], [tensor], *self._to_all(tensor), absorb, tensor.nbytes)

    @collective
    def broadcast(self, tensors: list[Tensor], opts) -> Work:
        (tensor,) = tensors
        is_root = self.rank() == opts.rootRank
        outgoing = [wire.to_bytes(tensor if is_root else None)] * self.size()
        sizes = self._from_root(opts.rootRank, wire.size_of(tensor))
        reads, writes = ([tensor], []) if is_root else ([], [tensor])

        def absorb(parts: list[Tensor]) -> None:
            fill_all(writes, [parts[opts.rootRank]])

        work = self._run("broadcast", opts, reads, writes, outgoing, sizes, absorb, tensor.nbytes)
        work.tensors = tensors
        return work

    @collective
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts=None) -> Work:
        targets = outputs[0]
        outgoing = [wire.to_bytes(inputs[0])] * self.size()
        sent = sum(target.nbytes for target in targets) - inputs[0].nbytes
        absorb = functools.partial(fill_all, targets)
        return self._run("all_gather", opts, inputs, targets, outgoing, list(map(wire.size_of, targets)), absorb, sent)

    @collective
    def all_gather_single(self, output: Tensor, input: Tensor, opts=None) -> Work:
        if output.numel() != input.numel() * self.size() or output.dtype != input.dtype:
            raise ValueError("output tensor must have the input's type, and world_size times its size")

        def absorb(parts: list[Tensor]) -> None:
            wire.fill(output, torch.cat(parts))

        sent = output.nbytes - input.nbytes
        return self._run("all_gather", opts, [input], [output], *self._to_all(input), absorb, sent)

    def _scatter_sums(self, output: Tensor, reads: list[Tensor], outgoing: list[Tensor], opts) -> Work:
        absorb = functools.partial(reduce_into, output, op=getattr(opts, "reduceOp", Op.SUM), last_rank=self.rank())
        sizes = [len(outgoing[self.rank()])] * self.size()
        sent = sum(tensor.nbytes for tensor in reads) - output.nbytes
        return self._run("reduce_scatter", opts, reads, [output], outgoing, sizes, absorb, sent)

    @collective
    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts=None) -> Work:
        return self._scatter_sums(outputs[0], inputs[0], list(map(wire.to_bytes, inputs[0])), opts)

    @collective
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts=None) -> Work:
        if input.numel() != output.numel() * self.size() or output.dtype != input.dtype:
            raise ValueError("input tensor must have the output's type, and world_size times its size")
        outgoing = [NOTHING] * self.size() if is_blank(input) else wire.to_bytes(input).tensor_split(self.size())
        return self._scatter_sums(output, [input], outgoing, opts)

    @collective
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts=None) -> Work:
        outward = [(peer, tensor.nbytes) for peer, tensor in zip(self.ranks, inputs, strict=False)]
        inward = [(peer, tensor.nbytes) for peer, tensor in zip(self.ranks, outputs, strict=False)]
        rank = self.ranks[self.rank()]
        seconds = max(costs.direct_seconds(run.machine, rank, way) for way in (outward, inward))
        sent = sum(size for peer, size in outward if peer != rank)
        outgoing = list(map(wire.to_bytes, inputs))
        sizes = list(map(wire.size_of, outputs))
        absorb = functools.partial(fill_all, outputs)
        return self._run("all_to_all", opts, inputs, outputs, outgoing, sizes, absorb, sent, seconds)

    @collective
    def all_to_all_single(self, output: Tensor, input: Tensor, output_splits, input_splits, opts=None) -> Work:
        def split(tensor: Tensor, sizes: list[int]) -> list[Tensor]:
            if not sizes and len(tensor) % self.size():
                raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
            return list(tensor.split_with_sizes(sizes or [len(tensor) // self.size()] * self.size()))

        self._uses_nccl([output, input])
        return self.alltoall(split(output, output_splits), split(input, input_splits), opts)

    @collective
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts) -> Work:
        empty = inputs[0].new_empty(0)
        outgoing = [inputs[0] if rank == opts.rootRank else empty for rank in range(self.size())]
        return self.alltoall(outputs[0] if outputs else [empty] * self.size(), outgoing, opts)

    @collective
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts) -> Work:
        empty = outputs[0].new_empty(0)
        incoming = [outputs[0] if rank == opts.rootRank else empty for rank in range(self.size())]
        return self.alltoall(incoming, inputs[0] if inputs else [empty] * self.size(), opts)

    @collective
    def barrier(self, opts=None) -> Work:
        work = self._run("barrier", opts, [], [], [NOTHING] * self.size(), [0] * self.size(), lambda parts: None, 0)
        if self._uses_nccl([]):
            work.wait()
            streams.current_stream().synchronize()
        return work

    def monitored_barrier(self, timeout=None, wait_all_ranks: bool = False) -> None:
        self.barrier().wait(timeout)

    def allreduce_coalesced(self, tensors: list[Tensor], opts=None) -> Work:
        return all_of([self.allreduce([tensor], opts) for tensor in tensors])

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts=None) -> Work:
        return all_of([self.all_gather_single(*pair, opts) for pair in zip(outputs, inputs, strict=False)])

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts=None) -> Work:
        return all_of([self.reduce_scatter_single(*pair, opts) for pair in zip(outputs, inputs, strict=False)])

    # Older versions of torch use these names.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # ---- Sends and receives

    @collective
    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        if self._uses_nccl(tensors):
            return self.transfer([(tensors[0], peer)], [], peer)
        streams.use_on_host("send", tensors, [])
        streams.spend("host launches", costs.P2P_LAUNCH_SECONDS)
        delivery = self.wire.send(streams.host().time, wire.to_bytes(tensors[0]), peer, tag + 2)
        return Work(once(delivery.finish), tensors, delivery.is_done)

    @collective
    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Work:
        if self._uses_nccl(tensors):
            return self.transfer([], [(tensors[0], peer)], peer)
        run.counts["host receives"] += 1
        delivery = self.wire.receive(wire.size_of(tensors[0]), peer, tag + 2)

        @once
        def finish(*timeout: object) -> None:
            sent, parts = delivery.finish(*timeout)
            fill_all(tensors, parts)
            arrival = sent + costs.gloo_seconds("send", 2, tensors[0].nbytes)
            streams.spend("host waits for gloo", max(arrival - streams.host().time, 0))

        return Work(finish, tensors, delivery.is_done)

    @collective
    def transfer(self, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]], pair=None) -> Work:
        """One NCCL kernel. It has no tags, starts when all its peers have come, and holds up its stream till then."""
        reads, writes = ([tensor for tensor, _ in way] for way in (sends, receives))
        self._uses_nccl([*reads, *writes])
        stream = self._communicator([*reads, *writes][0].device.index, pair)
        stream.follow(streams.current_stream())
        launch_seconds = costs.NCCL_LAUNCH_SECONDS + costs.P2P_LAUNCH_SECONDS * (len(sends) + len(receives))
        streams.enqueue(stream, "a send or receive", reads, writes, launch_seconds)
        for tensor in [*reads, *writes]:
            tensor.record_stream(stream)
        # Tag 0 carries the data, and tag 1 tells the sender when the receiver came.
        arrivals = [self.wire.receive(wire.size_of(tensor), peer, 0) for tensor, peer in receives]
        others = [self.wire.receive(0, peer, 1) for _, peer in sends]
        others += [self.wire.send(stream.time, wire.to_bytes(tensor), peer, 0) for tensor, peer in sends]
        others += [self.wire.send(stream.time, NOTHING, peer, 1) for _, peer in receives]
        ways = [[(self.ranks[peer], tensor.nbytes) for tensor, peer in way] for way in (sends, receives)]
        rank = self.ranks[self.rank()]
        link = self._link([rank, *(peer for way in ways for peer, _ in way)])
        seconds = max(costs.direct_seconds(run.machine, rank, way) for way in ways)
        run.counts["bytes sent"] += sum(tensor.nbytes for tensor in reads)
        run.counts["sends and receives"] += len(sends) + len(receives)
        done = stream.record_event()

        @once
        def catch_up() -> None:
            results = [delivery.finish() for delivery in arrivals + others]
            fill_all(writes, [parts[0] for _, parts in results])
            stream.time = max(stream.time, *(time for time, _ in results))
            streams.occupy(stream, "nccl send and receive", link, seconds)
            done.time = stream.time

        def finish(*timeout: object) -> None:
            catch_up()
            done.wait()

        stream.catch_up = catch_up
        return Work(finish, writes, lambda: catch_up() or done.query())


def all_of(works: list[Work]) -> Work:
    def finish(*timeout: object) -> None:
        for work in works:
            work.wait(*timeout)

    return Work(finish, [], lambda: all(work.is_completed() for work in works))


def batch_isend_irecv(operations: list[dist.P2POp]) -> list[Work]:
    group = operations[0].group or dist.group.WORLD
    sends, receives = (
        [(operation.tensor, operation.group_peer) for operation in operations if operation.op is kind]
        for kind in (dist.isend, dist.irecv)
    )
    if operations[0].tensor.is_cuda:
        return [group.transfer(sends, receives)]
    methods = {dist.isend: group.send, dist.irecv: group.recv}
    return [methods[each.op]([each.tensor], each.group_peer, each.tag) for each in operations]


def new_process_group(size, rank, ranks, backend, store, group_name, backend_options=None, timeout=None, **options):
    """Stands in for the function through which torch makes every group."""
    if ranks and dist.get_rank() not in ranks:
        return dist.GroupMember.NON_GROUP_MEMBER, None
    config = c10d.BackendConfig("cpu:gloo,cuda:nccl" if backend == dist.Backend.UNDEFINED else backend)
    backends = {device: str(name) for device, name in config.get_device_backend_map().items()}
    store = dist.PrefixStore(f"{group_name}/", store)
    group = Group(store, rank, list(ranks or range(size)), backends, timeout)
    group._set_group_name(group_name)
    group._set_group_desc(options.get("group_desc") or "undefined")
    c10d._world.pg_map[group] = (backend, store)
    c10d._world.pg_names[group] = group_name
    c10d._world.pg_backend_config[group] = str(config)
    c10d._world.pg_to_tag[group] = f"ptd:{group_name}"
    for tag in ("", f"ptd:{group_name}"):
        c10d._world.tags_to_pg.setdefault(tag, []).append(group)
    c10d._register_process_group(group_name, group)
    run.counts[f"{backend} groups"] += 1
    return group, store


def init_process_group(backend: str | None = None, **options: object) -> None:
    options.pop("device_id", None)  # so groups are never split from the world's communicator
    if run.is_alone or run.stands_for > 1:
        rank = int(os.environ["RANK"])
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.HashStore() if run.is_alone else dist.TCPStore(*address, is_master=rank == 0)
        options |= dict(store=store, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
        options.pop("init_method", None)
    stock_init_process_group(backend or ("nccl" if torch.cuda.is_available() else "gloo"), **options)


def install() -> None:
    c10d._new_process_group_helper = new_process_group
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = timedelta(minutes=10)
    for module in (dist, c10d):
        module.batch_isend_irecv = batch_isend_irecv
    dist.init_process_group = init_process_group
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP's timer for CUDA is not in this build
