"""One replica's models and their counters. Each poll updates them, so requests need not ask."""

import dataclasses
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from tritonclient.grpc import model_config_pb2

from gateway.tensors.model import Model, TensorSpec, Timing, WarmupInput, model_key
from gateway.triton.backends import why_apart, why_step_is_apart

_CONFIG_MAX_AGE = 1.0  # seconds; a model that is in use has its config read again after this
# Each poll also reads this many of the oldest configs, so its cost does not grow with idle models.
_REREADS_PER_POLL = 2
_IDLE_CONFIG_MAX_AGE = 4.0


@dataclass(frozen=True, slots=True)
class Counters:
    """Triton's statistics for one version of a model, over all clients."""

    executions: int = 0
    failures: int = 0
    requests: int = 0
    queue_ns: int = 0
    compute_ns: int = 0

    @classmethod
    def of(cls, stats: Any) -> "Counters":
        times = stats.inference_stats
        compute = times.compute_input.ns + times.compute_infer.ns + times.compute_output.ns
        queue = times.queue
        return cls(stats.execution_count, times.fail.count, queue.count, queue.ns, compute)

    def restarted_since(self, earlier: "Counters") -> bool:
        """A model that is loaded afresh counts from zero."""
        return self.executions < earlier.executions or self.failures < earlier.failures

    def timing_since(self, earlier: "Counters") -> Timing | None:
        scale = (self.requests - earlier.requests) * 1e9
        if scale <= 0:
            return None
        queue, compute = self.queue_ns - earlier.queue_ns, self.compute_ns - earlier.compute_ns
        return Timing(queue / scale, compute / scale, (queue + compute) / 1e9)


class Catalog:
    """Holds only what Triton lists, so no caller can make it grow."""

    def __init__(self, read_config: Callable[[str, str], Awaitable[Any | None]]) -> None:
        self.models: dict[str, dict[str, Model]] = {}  # by name and version; "" is the latest
        self.by_key: dict[str, Model] = {}  # every version
        self.counters: dict[str, Counters] = {}  # by key
        self.timings: dict[str, Timing] = {}  # by key, between the last two updates
        self.used: set[str] = set()
        self._read_config = read_config
        self._configs: dict[tuple[str, str], tuple[float, Any]] = {}
        self._changed: set[str] = set()  # names whose configs the next update must read

    def forget_configs(self) -> None:
        self._configs = {}

    async def has_changed(self, name: str) -> bool:
        """Asks Triton. If so, the next update reads the configs of all the model's versions."""
        newest = self.models.get(name, {}).get("")
        known = newest and self._configs.get((name, newest.version))
        if not known or await self._read_config(name, "") == known[1]:
            return False
        self._changed.add(name)
        return True

    async def update(self, model_stats: Any) -> None:
        counters = {model_key(each.name, each.version): Counters.of(each) for each in model_stats}
        reloaded = {n for n, c in counters.items() if c.restarted_since(self.counters.get(n, c))}

        listed = [(stats.name, stats.version) for stats in model_stats]
        configs = {key: self._configs[key] for key in listed if key in self._configs}
        now = monotonic()
        by_age = sorted(configs, key=lambda key: configs[key][0])
        stale = [key for key in by_age if now - configs[key][0] > _CONFIG_MAX_AGE]
        due = {k for k in stale[:_REREADS_PER_POLL] if now - configs[k][0] > _IDLE_CONFIG_MAX_AGE}
        due |= {key for key in stale if key[0] in self.used}
        due |= {key for key in configs if model_key(*key) in reloaded or key[0] in self._changed}
        self._changed = set()
        self.used -= {name for name, _ in due}
        changed = False
        for key in listed:
            if (key in due or key not in configs) and (config := await self._read_config(*key)):
                changed |= key not in configs or configs[key][1] != config
                configs[key] = now, config
        if changed or configs.keys() != self._configs.keys() or not configs:
            self.models = _describe_all({key: config for key, (_, config) in configs.items()})
            self.by_key = {m.key: m for versions in self.models.values() for m in versions.values()}
        self._configs = configs

        self.timings = {
            name: timing
            for name, earlier in self.counters.items()
            if name in counters and (timing := counters[name].timing_since(earlier))
        }
        self.counters = counters

    def timing(self, model: Model) -> Timing | None:
        """An ensemble has no queue of its own, and runs at the pace of its slowest step."""
        found = [self.timings[n] for n in model.steps or [model.key] if n in self.timings]
        if not found:
            return None
        execution, total = max(t.execution for t in found), max(t.total for t in found)
        return Timing(sum(t.queue for t in found), execution, total)


def _describe_all(configs: dict[tuple[str, str], Any]) -> dict[str, dict[str, Model]]:
    ordered = sorted(configs.items(), key=lambda item: (item[0][0], int(item[0][1])))
    # A step of an ensemble names the latest version as -1.
    steps = {(name, "-1"): (config, version) for (name, version), config in ordered}
    steps |= {key: (config, key[1]) for key, config in ordered}
    models: dict[str, dict[str, Model]] = {}
    for (name, version), config in ordered:
        versions = models.setdefault(name, {})
        versions[version] = versions[""] = _describe(config, version, steps)
    return models


def _describe(config: Any, version: str, others: dict[tuple[str, str], tuple[Any, str]]) -> Model:
    batching = config.max_batch_size > 0
    groups = [group for group in config.instance_group if not group.passive]  # those get no work
    instances = sum(group.count * max(len(group.gpus), 1) for group in groups) or 1
    stateful, sequences = config.HasField("sequence_batching"), config.sequence_batching
    dynamic = batching and config.HasField("dynamic_batching")
    slots = sequences.oldest.max_candidate_sequences or max(config.max_batch_size, 1)
    id_types = {control.data_type for each in sequences.control_input for control in each.control}
    model = Model(
        name=config.name,
        version=version,
        inputs={entry.name: _spec(entry, batching) for entry in config.input},
        outputs={entry.name: _spec(entry, batching) for entry in config.output},
        max_batch=config.max_batch_size,
        instances=instances,
        capacity=instances * (config.max_batch_size if dynamic else 1),
        mixes_requests=dynamic or (stateful and batching),
        batch_delay=config.dynamic_batching.max_queue_delay_microseconds / 1e6,
        decoupled=config.model_transaction_policy.decoupled,
        sequence_slots=instances * slots if stateful else 0,
        sequence_idle=sequences.max_sequence_idle_microseconds / 1e6,
        string_sequence_ids=model_config_pb2.TYPE_STRING in id_types,
        short_sequence_ids=bool(
            id_types & {model_config_pb2.TYPE_INT32, model_config_pb2.TYPE_UINT32}
        ),
        iterative=sequences.iterative_sequence,
        cached=config.response_cache.enable,
        default_priority=config.dynamic_batching.default_priority_level,
        lowest_priority=config.dynamic_batching.priority_levels,
        sees_requests_apart=why_apart(config),
        warmup={
            name: WarmupInput(tuple(entry.dims), entry.random_data, entry.input_data_file)
            for sample in config.model_warmup[:1]
            for name, entry in sample.inputs.items()
        },
    )
    named = [(step.model_name, str(step.model_version)) for step in config.ensemble_scheduling.step]
    steps = [_describe(*others[step], others) for step in named if step in others]
    if len(steps) < len(named):
        # A step whose name is in two repositories cannot be asked about. It may batch.
        unseen = dataclasses.replace(model, capacity=model.max_batch or 1, mixes_requests=batching)
        steps.append(unseen)
    if not steps:
        return model
    nested = any(step.steps for step in steps)
    return dataclasses.replace(
        model,
        instances=max(step.instances for step in steps),
        capacity=max(step.capacity for step in steps),
        mixes_requests=any(step.mixes_requests for step in steps),
        batch_delay=sum(step.batch_delay for step in steps),
        decoupled=any(step.decoupled for step in steps),
        sequence_slots=min((s.sequence_slots for s in steps if s.sequence_slots), default=0),
        sequence_idle=max(step.sequence_idle for step in steps),
        # A probe with a string id would crash Triton: see Model.check_nested_sequence.
        string_sequence_ids=not nested and any(step.string_sequence_ids for step in steps),
        short_sequence_ids=any(step.short_sequence_ids for step in steps),
        nested=nested,
        stateless_outputs=frozenset(model.outputs) - _fed_by_state(config, steps),
        iterative=all(step.iterative for step in steps if step.sequence_slots),
        default_priority=max(step.default_priority for step in steps),
        lowest_priority=max(step.lowest_priority for step in steps),
        cached=model.cached or any(step.cached for step in steps),
        sees_requests_apart=next(
            (why_step_is_apart(step, model) for step in steps if step.sees_requests_apart), ""
        ),
        steps=tuple(
            {key: None for step in steps for key in (step.key, *step.steps) if key != model.key}
        ),
    )


def _fed_by_state(ensemble: Any, steps: list[Model]) -> set[str]:
    """The tensors that a stateful step gives, and all that are computed from them."""
    stateful = {step.name for step in steps if step.sequence_slots}
    found: set[str] = set()
    for _ in steps if stateful else ():  # the steps may be listed in any order
        for step in ensemble.ensemble_scheduling.step:
            if step.model_name in stateful or found.intersection(step.input_map.values()):
                found.update(step.output_map.values())
    return found


def _spec(entry: Any, batching: bool) -> TensorSpec:
    datatype = model_config_pb2.DataType.Name(entry.data_type).removeprefix("TYPE_")
    return TensorSpec(
        name=entry.name,
        datatype="BYTES" if datatype == "STRING" else datatype,
        dims=tuple(entry.dims),
        batched=batching and not entry.is_shape_tensor,
        optional=getattr(entry, "optional", False),
        padded=entry.is_non_linear_format_io,
    )
