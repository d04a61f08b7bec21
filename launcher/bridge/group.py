"""The `ProcessGroup` that a script gets. It checks and stages a call's tensors, and queues the rest for its thread."""

from __future__ import annotations

import datetime
import math
import queue
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .channel import Channel
from .collectives import Collectives, describe
from .island import Island
from .messages import Messages
from .reductions import Reduction, reduction_of
from .staging import Stage
from .work import Work

BACKEND = "ddpctl"
Step = Callable[[], object]
Tensors = Sequence[Tensor]


class Group(dist.ProcessGroup):
    def __init__(self, channel: Channel, island: Island, messages: Messages, name: str, store: Any) -> None:
        super().__init__(channel.me, channel.size)
        self._channel, self._island, self._messages = channel, island, messages
        self._name, self._description, self._store = name, "", store
        self._collectives = Collectives(channel, island)
        self._queue: queue.SimpleQueue[tuple[Work, Sequence[Step]] | None] = queue.SimpleQueue()
        self._open = True
        self._thread = threading.Thread(target=self._serve, name="bridge group", daemon=True)
        self._thread.start()

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        tensors, stage = _listed(tensors), Stage()
        steps: list[Step] = []
        for tensor in tensors:
            reduction = _reduction(opts, tensor)
            if self._island.reduces_on_device(tensor, reduction) and self._collectives.uses_islands(tensor):
                self._island.reduce_on_device(tensor, reduction)
                # If the ranks disagree, NCCL never finishes. So that is found out before the wait for it.
                steps += [partial(self._collectives.all_reduce, stage.in_place(tensor), reduction, stage.await_inputs)]
            else:
                steps += [stage.await_inputs, partial(self._collectives.all_reduce, stage.in_place(tensor), reduction)]
        return self._enqueue(stage, tensors, steps)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        (tensor,), stage, root = tensors, Stage(), self._member(opts.rootRank)
        flat = stage.in_place(tensor) if root == self._channel.me else stage.input(tensor)
        return self._submit(stage, tensors, partial(self._collectives.reduce, flat, _reduction(opts, tensor), root))

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        (tensor,), stage, root = _listed(tensors), Stage(), self._member(getattr(opts, "rootRank", opts or 0))
        flat = stage.input(tensor) if root == self._channel.me else stage.output(tensor)
        return self._submit(stage, [tensor], partial(self._collectives.broadcast, flat, root))

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        if isinstance(inputs, Tensor):
            outputs, inputs = [outputs], [inputs]
        stage = Stage()
        steps = [self._gather_all(list(map(stage.output, to)), stage.input(own)) for to, own in zip(outputs, inputs)]
        return self._submit(stage, [tensor for parts in outputs for tensor in parts], *steps)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        return self.allgather(list(zip(*outputs)), inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        stage = Stage()
        steps = [self._gather_all(self._split(stage.output(to)), stage.input(own)) for to, own in zip(outputs, inputs)]
        return self._submit(stage, outputs, *steps)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        stage, pairs = Stage(), zip(outputs, inputs)
        steps = [self._scatter_sums(stage.output(own), list(map(stage.input, parts)), opts) for own, parts in pairs]
        return self._submit(stage, outputs, *steps)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        stage, pairs = Stage(), zip(outputs, inputs)
        steps = [self._scatter_sums(stage.output(own), self._split(stage.input(whole)), opts) for own, whole in pairs]
        return self._submit(stage, outputs, *steps)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        stage, root = Stage(), self._member(opts.rootRank)
        own, results = stage.input(inputs[0]), outputs[0] if root == self._channel.me else []
        parts = list(map(stage.output, results))
        if root == self._channel.me:
            self._require_parts("gather", parts, own, alike=True)
        return self._submit(stage, results, partial(self._collectives.gather, parts, own, root))

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        stage, root = Stage(), self._member(opts.rootRank)
        own, is_root = stage.input(input), root == self._channel.me
        parts = self._split(stage.output(output)) if is_root else []
        if is_root:
            self._require_parts("gather", parts, own, alike=True)
        return self._submit(stage, [output], partial(self._collectives.gather, parts, own, root))

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        stage, root = Stage(), self._member(opts.rootRank)
        own, parts = stage.output(outputs[0]), list(map(stage.input, inputs[0] if root == self._channel.me else []))
        if root == self._channel.me:
            self._require_parts("scatter", parts, own, alike=True)
        return self._submit(stage, outputs, partial(self._collectives.scatter, own, parts, root))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        stage = Stage()
        step = self._exchange(list(map(stage.output, outputs)), list(map(stage.input, inputs)))
        return self._submit(stage, outputs, step)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any = None
    ) -> Work:
        def split(flat: Tensor, shape: Sequence[int], rows: Sequence[int]) -> Tensors:
            row = math.prod(shape[1:])
            return flat.split([count * row for count in rows]) if rows else self._split(flat)

        stage = Stage()
        incoming = split(stage.output(output), output.shape, output_rows)
        step = self._exchange(incoming, split(stage.input(input), input.shape, input_rows))
        return self._submit(stage, [output], step)

    def barrier(self, opts: Any = None) -> Work:
        seconds = opts.timeout.total_seconds() if opts else 0  # negative unless the script set it
        return self._submit(Stage(), [], partial(self._collectives.barrier, seconds if seconds > 0 else None))

    def monitored_barrier(self, timeout: datetime.timedelta, wait_all_ranks: bool = False) -> None:
        self._submit(Stage(), [], partial(self._collectives.monitored_barrier, timeout.total_seconds())).wait()

    def send(self, tensors: Tensors, dst: int, tag: int) -> Work:
        channel, stage, peer = self._channel, Stage(), self._peer(dst)
        flat, work = stage.input(tensors[0]), Work(channel.mesh, self._messages.new_key(), stage, tensors)
        transfer = self._messages.send(work.key, flat, peer, f"{channel.key} {tag}", channel.timeout)
        return _run_apart(work, stage.await_inputs, transfer)

    def recv(self, tensors: Tensors, src: int, tag: int) -> Work:
        return self._receive(tensors, [self._peer(src)], tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._receive(tensors, [rank for rank in self._channel.ranks if rank != self._channel.mesh.rank], tag)

    # The same methods under the other names that torch's releases call them by.
    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def shutdown(self) -> None:
        self.close()
        self._thread.join()

    def close(self) -> None:
        """Take no more calls. The group's thread ends after those that are queued."""
        self._open = False
        self._queue.put(None)

    def abort(self) -> None:
        mesh = self._channel.mesh
        mesh.fail(f"Connection closed by peer: {mesh.layout.name(mesh.rank)} aborted its process group")

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._channel.timeout = timeout.total_seconds()

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
    _device_types = property(lambda self: [torch.device("cpu")])  # where objects are to be pickled to

    def _get_backend(self, device: Any) -> Group:
        """torch asks a group's backend what it can do. This group is its own."""
        return self

    supports_coalescing = supports_splitting = supports_time_estimate = False

    def _start_coalescing(self, device: Any) -> NoReturn:
        raise NotImplementedError("ddpctl's bridge does not support _coalescing_manager with a device")

    def split_group(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("ddpctl's bridge does not support split_group: use new_group")

    def _gather_all(self, parts: Tensors, own: Tensor) -> Step:
        self._require_parts("all_gather", parts, own)
        return partial(self._collectives.all_gather, parts, own)

    def _scatter_sums(self, own: Tensor, parts: Tensors, opts: Any) -> Step:
        self._require_parts("reduce_scatter", parts, own)
        return partial(self._collectives.reduce_scatter, own, parts, _reduction(opts, own))

    def _exchange(self, incoming: Tensors, outgoing: Tensors) -> Step:
        self._require_count("all_to_all", outgoing)
        self._require_parts("all_to_all", incoming, outgoing[self._channel.me])
        return partial(self._collectives.all_to_all, incoming, outgoing)

    def _receive(self, tensors: Tensors, senders: Sequence[int], tag: int) -> Work:
        channel, stage = self._channel, Stage()
        flat, work = stage.output(tensors[0]), Work(channel.mesh, self._messages.new_key(), stage, tensors)
        transfer = self._messages.receive(work.key, flat, senders, f"{channel.key} {tag}", channel.timeout)
        return _run_apart(work, lambda: setattr(work, "source", channel.ranks.index(transfer())))

    def _split(self, flat: Tensor) -> Tensors:
        if flat.numel() % self._channel.size:
            raise ValueError(f"{describe(flat)} cannot be split evenly among {self._channel.size} ranks")
        return list(flat.tensor_split(self._channel.size))

    def _require_count(self, call: str, parts: Tensors) -> None:
        if len(parts) != self._channel.size:
            raise ValueError(f"{call} needs a tensor for each of {self._channel.size} ranks, and got {len(parts)}")

    def _require_parts(self, call: str, parts: Tensors, own: Tensor, *, alike: bool = False) -> None:
        self._require_count(call, parts)
        for member, part in enumerate(parts):
            if part.dtype != own.dtype or (part.numel() != own.numel() and (alike or member == self._channel.me)):
                raise ValueError(f"{call} has {describe(part)} for rank {member}, which does not fit {describe(own)}")

    def _member(self, member: int) -> int:
        if not 0 <= member < self._channel.size:
            raise ValueError(f"there is no rank {member} in a group of {self._channel.size}")
        return member

    def _peer(self, member: int) -> int:
        if member == self._channel.me:
            raise NotImplementedError("ddpctl's bridge does not support send and recv from a rank to itself")
        return self._channel.ranks[self._member(member)]

    def _submit(self, stage: Stage, results: Tensors, *steps: Step) -> Work:
        return self._enqueue(stage, results, (stage.await_inputs, *steps))

    def _enqueue(self, stage: Stage, results: Tensors, steps: Sequence[Step]) -> Work:
        if not self._open:
            raise RuntimeError("this process group has been destroyed")
        work = Work(self._channel.mesh, self._channel.key, stage, results)
        self._queue.put((work, steps))
        return work

    def _serve(self) -> None:
        while job := self._queue.get():
            job[0].run(job[1])
            del job  # and with it the tensors, before the next wait
        self._channel.leave()


def _run_apart(work: Work, *steps: Step) -> Work:
    threading.Thread(target=work.run, args=(steps,), name="bridge message", daemon=True).start()
    return work


def _listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _reduction(opts: Any, tensor: Tensor) -> Reduction:
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    return reduction_of(dist.ReduceOp(op) if isinstance(op, dist.ReduceOp.RedOpType) else op, tensor.dtype)
