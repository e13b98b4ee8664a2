"""Applies a plan to a model: every pass, in order."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from colo_plugin.comm.dims import EXPERT_REPLICAS, EXPERT_WEIGHTS, GRADIENT, STAGE_PEERS
from colo_plugin.comm.group import Group
from colo_plugin.compiled.layers import ModelCompiler
from colo_plugin.compiled.substitutes import Substitutes
from colo_plugin.config import refuse
from colo_plugin.context_parallel.layers import split_rows
from colo_plugin.engine.activations import offload_activations
from colo_plugin.engine.calls import run_calls_in_engine
from colo_plugin.engine.engine import Engine
from colo_plugin.engine.guards import guard
from colo_plugin.engine.hook_reads import show_weights_to_hooks
from colo_plugin.engine.model import ShardedModel, move_buffers
from colo_plugin.engine.replicas import make_replicas_equal
from colo_plugin.expert_parallel.layers import distribute_experts
from colo_plugin.expert_parallel.plan import expert_problems
from colo_plugin.ops.embedding import reader_of
from colo_plugin.ops.fused.install import Fusions, start_kernels
from colo_plugin.ops.logits import Head
from colo_plugin.ops.loss_plan import LossPlan, plan_loss
from colo_plugin.ops.tuning import tune_linears
from colo_plugin.params.adoption import adopt, publish
from colo_plugin.params.module_view import params_within
from colo_plugin.params.parameter import ManagedParam
from colo_plugin.params.patches import Patches
from colo_plugin.params.prober import Prober
from colo_plugin.params.structure import ModelStructure, count_elements
from colo_plugin.pipeline.partition import pipeline_problems
from colo_plugin.pipeline.probe import cut_problems, read_before_layers
from colo_plugin.plan import Plan, build_plan
from colo_plugin.tensor_parallel.hooks import is_watched
from colo_plugin.tensor_parallel.probe import Verdict, choose_modes, choose_tower_modes
from colo_plugin.tensor_parallel.region import Mode, Region, SplitLayers
from colo_plugin.tensor_parallel.sequence import Runs, SequenceParallel
from colo_plugin.tensor_parallel.sequence_probe import find_runs
from colo_plugin.tensor_parallel.watch import watch_hooks
from colo_plugin.zero.boundaries import mark_boundaries
from colo_plugin.zero.trace import Unit


def parallelize(structure: ModelStructure, engine: Engine) -> ShardedModel:
    """Shard a model in place. Every rank calls it. `Slot` says how the passes' wrappers nest."""
    mesh, context, patches = engine.mesh, engine.context, Patches()
    prober = Prober(structure, context, mesh.world, engine.autocast_dtype)

    refuse(pipeline_problems(structure, engine.settings) + expert_problems(structure, mesh.ep.size))
    make_replicas_equal(structure.root, mesh.world)
    move_buffers(structure.root, context.device)
    plan = _make_plan(engine, prober)
    _open_groups(plan, engine, count_elements(structure.root))
    fuses = start_kernels(engine.settings, mesh.world, context.device)
    fusions = Fusions(structure.modules.values() if fuses else ())

    params = adopt(structure, plan.specs, context, engine.storage_of, reader_of, patches, mesh.ep)
    linears = tune_linears(structure, patches, partial(Head, plan=_plan_loss(engine, fuses)))
    units = _store_weights(plan, params, engine)
    structure.before_sharding(patches)
    load = engine.statistics.expert_load
    distribute_experts(structure, mesh.ep, partial(engine.store.barrier, "ep"), context, load, patches)
    split = SplitLayers(plan.tensor_parallel, linears, context, patches)
    regions = split.regions
    if units or mesh.dims.size(*GRADIENT) > 1:
        mark_boundaries(structure, engine.store, units, linears, patches)
    if engine.pipeline:
        engine.pipeline.stages.add(structure, plan.partition, plan.buffer_stages, patches)
    engine.buffers.add(structure.root, plan.buffer_stages, patches)
    show_weights_to_hooks(structure.root, params, engine.store, patches)
    run_calls_in_engine(structure, engine, patches)
    guard(structure, params, engine, patches)

    # Probes change nothing. What they find is applied here.
    if engine.pipeline:
        refuse(cut_problems(prober))
    verdict = _probe_regions(plan, regions, engine, prober)
    verdict.apply(patches)
    sequences = SequenceParallel(regions, context)
    if engine.settings.sequence_parallel and mesh.tp.size > 1:
        sequences.install(_probe_sequences(plan, regions, engine, prober), patches)
    watch_hooks(structure, split, verdict.partial, sequences, patches)
    split_rows(structure, mesh.cp, partial(engine.store.barrier, "cp"), context, patches)
    offload_activations(structure, engine, patches)
    fusions.apply(prober, is_watched, patches)
    ModelCompiler(structure, partial(Substitutes, linears, split, sequences, context), context, patches).install()
    return ShardedModel(structure, engine, plan, params, regions, frozenset(verdict.modes), fusions.counts(), patches)


def _make_plan(engine: Engine, prober: Prober) -> Plan:
    dims = engine.mesh.dims
    build = partial(build_plan, prober.structure, engine.settings, dims, autocast_dtype=engine.autocast_dtype)
    plan = build()
    return build(read_before_layers(plan.specs, prober), plan.tensor_parallel) if engine.pipeline else plan


def _plan_loss(engine: Engine, fuses: bool) -> LossPlan:
    gpu_memory = engine.device.capacity if engine.context.device.type == "cuda" else None
    return plan_loss(gpu_memory, engine.store.offloads, fuses)


def _open_groups(plan: Plan, engine: Engine, num_elements: int) -> None:
    """All that any stage needs, in one order, since making a group takes every rank."""
    mesh, specs = engine.mesh, plan.specs.values()
    for axes in sorted({axes for spec in specs for axes in (spec.shard_axes, spec.replicate_axes)}):
        mesh.group(*axes)
    for axes in (EXPERT_WEIGHTS, EXPERT_REPLICAS, STAGE_PEERS) if mesh.ep.size > 1 else ():
        mesh.group(*axes)
    mesh.widen_windows(num_elements)
    for pp_stages in sorted({spec.pp_stages for spec in specs if len(spec.pp_stages) > 1}):
        mesh.across_stages(pp_stages)


def _store_weights(plan: Plan, params: list[ManagedParam], engine: Engine) -> dict[str, Unit]:
    mesh = engine.mesh
    engine.gradients.add(params)
    for param in params:
        if param.storage is None:
            publish(param, mesh)
    with mesh.world.failing_together("loading its weights"), torch.no_grad():
        return engine.store.add(plan.chunks[mesh.pp.index], params, partial(publish, mesh=mesh))


def _own_layers(plan: Plan, structure: ModelStructure, pp_stage: int) -> Runs:
    partition = plan.partition
    return [[structure.layers[i] for i in partition.layers_of(v)] for v in partition.virtual_stages_of(pp_stage)]


def _probe_regions(plan: Plan, regions: list[Region], engine: Engine, prober: Prober) -> Verdict:
    structure = prober.structure
    if engine.mesh.tp.size == 1 or structure.sample is None:
        return Verdict({}, frozenset())
    stacks = _own_layers(plan, structure, engine.mesh.pp.index) if engine.pipeline else structure.stacks.values()
    verdict = choose_modes(regions, [layer for stack in stacks for layer in stack], prober)
    verdict |= choose_tower_modes([region for region in regions if region not in verdict.modes], prober)
    return _agree_over_ep(verdict, [region for region in regions if region.module in structure.experts], engine.mesh.ep)


def _agree_over_ep(verdict: Verdict, experts: list[Region], ep: Group) -> Verdict:
    """Each ep rank has probed its own experts. Their results are added up, so all must be partial sums, or none."""
    mine = [verdict.modes.get(region) == Mode.GATHERED for region in experts]
    flags = ep.all_reduce_max(mine, "how the experts run over tp")
    changed = [region for region, own, flag in zip(experts, mine, flags, strict=True) if flag and not own]
    whole = {param for region in changed for param in params_within(region.module)}
    modes = {**verdict.modes, **dict.fromkeys(changed, Mode.GATHERED)}
    return replace(verdict, modes=modes, partial=verdict.partial - whole)


def _probe_sequences(plan: Plan, regions: list[Region], engine: Engine, prober: Prober) -> Runs:
    if prober.structure.sample is None:
        refuse(["sequence_parallel needs a transformers model that reads tokens. Remove the setting."])
    runs = find_runs(_own_layers(plan, prober.structure, engine.mesh.pp.index), regions, prober)
    if isinstance(runs, str):
        refuse([f"sequence_parallel does not fit this model. {runs} Remove the setting."])
    assert not isinstance(runs, str)
    return runs
