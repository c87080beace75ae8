"""The passes of each stage, in their order."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from oarlock_compiler.backend import Backend, DevicePass, Pipeline
from oarlock_compiler.backend.registry import find_backend
from oarlock_compiler.custom.kernel import Kernel, checked_kernels
from oarlock_compiler.fallback.refusals import RefuseKernels, RefuseOps, RefuseProducts
from oarlock_compiler.fallback.save_copies import SaveCopies
from oarlock_compiler.features.recipes import SCHEMES, Recipe, check_precision
from oarlock_compiler.passes.base import Pass
from oarlock_compiler.passes.budget.fit_memory import FitMemory
from oarlock_compiler.passes.corruption.check_matmuls import CheckMatmuls
from oarlock_compiler.passes.graph.bind_kernels import BindKernels
from oarlock_compiler.passes.graph.check_program import CheckProgram
from oarlock_compiler.passes.graph.derive_step import DeriveStep
from oarlock_compiler.passes.graph.differentiate import Differentiate
from oarlock_compiler.passes.graph.flatten_branches import FlattenBranches
from oarlock_compiler.passes.graph.fold_batch_norm import FoldBatchNorm
from oarlock_compiler.passes.graph.fuse_attention import FuseAttention
from oarlock_compiler.passes.graph.mark_layers import MarkLayers
from oarlock_compiler.passes.graph.quantize import Quantize
from oarlock_compiler.passes.graph.quantize_attention import QuantizeAttention
from oarlock_compiler.passes.graph.recognize_experts import RecognizeExperts
from oarlock_compiler.passes.graph.recognize_norms import RecognizeNorms
from oarlock_compiler.passes.graph.recognize_rotary import RecognizeRotary
from oarlock_compiler.passes.graph.resolve_calls import ResolveCalls
from oarlock_compiler.passes.graph.set_precision import SetPrecision
from oarlock_compiler.passes.graph.simplify import Simplify
from oarlock_compiler.passes.graph.simplify_control import SimplifyControl
from oarlock_compiler.passes.graph.sink_transposes import SinkTransposes
from oarlock_compiler.passes.kernels.decompose import Decompose
from oarlock_compiler.passes.kernels.derive_bind import DeriveBind
from oarlock_compiler.passes.kernels.factor_scales import FactorScales
from oarlock_compiler.passes.kernels.form_kernels import FormKernels
from oarlock_compiler.passes.kernels.hoist_weights import HoistWeights
from oarlock_compiler.passes.kernels.lower_to_linalg import LowerToLinalg
from oarlock_compiler.passes.kernels.outline_custom import OutlineCustom
from oarlock_compiler.passes.kernels.skip_gaps import SkipGaps
from oarlock_compiler.passes.pipelining.check_stages import CheckStages
from oarlock_compiler.passes.pipelining.join_micro_batches import JoinMicroBatches
from oarlock_compiler.passes.pipelining.place_stages import PlaceStages
from oarlock_compiler.passes.pipelining.schedule_pipeline import SchedulePipeline
from oarlock_compiler.passes.pipelining.split_batch import SplitBatch
from oarlock_compiler.passes.pipelining.split_stages import SplitStages
from oarlock_compiler.passes.plan.insert_copies import InsertCopies
from oarlock_compiler.passes.plan.insert_transfers import InsertTransfers
from oarlock_compiler.passes.plan.order_steps import OrderSteps
from oarlock_compiler.passes.plan.overlap_collectives import OverlapCollectives
from oarlock_compiler.passes.plan.plan_memory import PlanMemory
from oarlock_compiler.passes.plan.write_in_place import WriteInPlace
from oarlock_compiler.passes.sharding.auto.apply_plan import ApplyPlan
from oarlock_compiler.passes.sharding.auto.prediction import PredictCost
from oarlock_compiler.passes.sharding.auto.search import SearchShardings
from oarlock_compiler.passes.sharding.merge_collectives import MergeCollectives
from oarlock_compiler.passes.sharding.partition import Partition
from oarlock_compiler.passes.sharding.propagate import PropagateShardings
from oarlock_compiler.passes.sharding.strategies import ApplyStrategies
from oarlock_compiler.passes.training.apply_optimizer import ApplyOptimizer
from oarlock_compiler.passes.training.regather import Regather
from oarlock_compiler.passes.training.request_gradients import RequestGradients
from oarlock_compiler.passes.training.select_loss import SelectLoss
from oarlock_dialects.errors import CompileError


def stages_of(target: str) -> list[str]:
    return [*passes_by_stage(target), find_backend(target).listing_stage]


def passes_by_stage(
    target_name: str, precision: str | Recipe | None = None, kernels: tuple[Kernel, ...] = ()
) -> dict[str, list[Pass]]:
    backend = find_backend(target_name)
    host = find_backend(backend.fallback_target)

    offered = checked_kernels(backend.kernels())

    def for_both(passes: Callable[[Backend], Sequence[Pass]]) -> list[Pass]:
        hosts = [p for p in passes(host) if backend != host and isinstance(p, DevicePass)]
        return [*passes(backend), *(dataclasses.replace(p, fallback=1) for p in hosts)]

    recipe = check_precision(precision)
    lowering = (
        RequestGradients(_wide_precision(recipe)),
        SimplifyControl(),
        *_marking_passes(recipe),
        Differentiate(),
        SimplifyControl(),
        FlattenBranches(),
        SinkTransposes(),
        FoldBatchNorm(),
        *_precision_passes(recipe),
        DeriveStep(),
        *_attention_passes(recipe),
    )
    splitting = (PropagateShardings(), ApplyOptimizer(), Partition(), Regather())
    placing = WriteInPlace(int(backend.overwrites_operands), int(host.overwrites_operands))
    alignment = backend.chip().alignment
    shared: dict[str, Sequence[Pass]] = {
        "import": [],
        "graph": [
            CheckProgram(),
            SelectLoss(),
            Simplify(),
            RecognizeNorms(),
            RecognizeRotary(),
            RecognizeExperts(),
            FuseAttention(),
            PlaceStages(target_name),
            ApplyStrategies(training=1),
            ApplyPlan(training=1),
            SearchShardings(target_name, (*lowering, *splitting, MergeCollectives()), training=1),
            *lowering,
            ApplyStrategies(),
            BindKernels(given=kernels, offered=offered),
            ApplyPlan(),
            SearchShardings(target_name),
            SplitBatch(),
            *splitting,
            JoinMicroBatches(),
            SplitStages(),
            MergeCollectives(),
            ResolveCalls(given=kernels, offered=offered),
            PredictCost(target_name),
        ],
        "kernels": [
            FactorScales(),
            SkipGaps(),
            RefuseProducts(target_name),
            *for_both(lambda side: side.fused_passes()),
            Decompose(),
            SinkTransposes(),
            RefuseProducts(target_name),
            *for_both(lambda side: side.layout_passes()),
            HoistWeights(),
            DeriveBind(),
            RefuseOps(target_name),
            SaveCopies(),
            OutlineCustom(),
            FormKernels(int(backend.stores_several_results)),
            CheckMatmuls(target_name),
            LowerToLinalg(),
            RefuseKernels(target_name),
        ],
        "plan": [
            InsertTransfers(),
            InsertCopies(),
            OrderSteps(),
            OverlapCollectives(),
            SchedulePipeline(target_name),
            FitMemory(target_name, placing.overwrites, placing.fallback_overwrites, alignment),
            placing,
            PlanMemory(alignment),
            CheckStages(),
        ],
    }
    own = backend.stages()
    if taken := [name for name in (*own, backend.listing_stage) if name in shared]:
        raise CompileError(f"the backend {target_name} may not call a stage of its own {taken[0]}")
    pipeline = Pipeline({**shared, **own})
    backend.edit_pipeline(pipeline)
    return pipeline.stages


def _quantizes(recipe: Recipe) -> bool:
    return recipe.name in SCHEMES or bool(recipe.overrides)


def _marking_passes(recipe: Recipe | None) -> list[Pass]:
    return [MarkLayers(recipe.name, recipe.overrides)] if recipe and _quantizes(recipe) else []


def _precision_passes(recipe: Recipe | None) -> list[Pass]:
    if recipe is None:
        return []
    if not _quantizes(recipe):
        return [SetPrecision(recipe.wide)]
    # Weights are quantized from their own values, and not from those of the wide precision.
    narrowing = [SetPrecision(recipe.wide)] if recipe.wide != "f32" else []
    return [SetPrecision("f32"), Quantize(recipe.name, recipe.overrides), *narrowing]


def _wide_precision(recipe: Recipe | None) -> str:
    return "" if recipe is None else recipe.wide


def _attention_passes(recipe: Recipe | None) -> list[Pass]:
    return [QuantizeAttention()] if recipe and recipe.attention else []
