"""Turns the configs that Triton gives into the gateway's models. No I/O."""

import dataclasses
from typing import Any

from tritonclient.grpc import model_config_pb2

from gateway.tensors.model import Model, TensorSpec, WarmupInput
from gateway.triton.backends import why_apart, why_step_is_apart


def describe_all(configs: dict[tuple[str, str], Any]) -> dict[str, dict[str, Model]]:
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
    batcher = config.dynamic_batching
    policies = [batcher.default_queue_policy, *batcher.priority_queue_policy.values()]
    model = Model(
        name=config.name,
        version=version,
        inputs={entry.name: _spec(entry, batching) for entry in config.input},
        outputs={entry.name: _spec(entry, batching) for entry in config.output},
        max_batch=config.max_batch_size,
        backend=config.backend,
        instances=instances,
        capacity=instances * (config.max_batch_size if dynamic else 1),
        mixes_requests=dynamic or (stateful and batching),
        batch_delay=batcher.max_queue_delay_microseconds / 1e6,
        preferred_batch=max(batcher.preferred_batch_size, default=0),
        decoupled=config.model_transaction_policy.decoupled,
        sequence_slots=instances * slots if stateful else 0,
        sequence_idle=sequences.max_sequence_idle_microseconds / 1e6,
        string_sequence_ids=model_config_pb2.TYPE_STRING in id_types,
        short_sequence_ids=bool(
            id_types & {model_config_pb2.TYPE_INT32, model_config_pb2.TYPE_UINT32}
        ),
        iterative=sequences.iterative_sequence,
        cached=config.response_cache.enable,
        default_priority=batcher.default_priority_level,
        lowest_priority=batcher.priority_levels,
        sees_requests_apart=why_apart(config),
        counts_requests=bool(config.batch_input or config.batch_output),
        stop_input=next((entry.name for entry in config.input if _stops(entry)), ""),
        # With KIND_MODEL, the model chooses its devices, as vLLM does.
        may_use_gpu=any(group.kind != group.KIND_CPU for group in groups),
        python=config.backend == "python" or config.runtime.endswith(".py"),
        queue_refuses=any(map(_refuses, policies)),
        parameters={name: value.string_value for name, value in config.parameters.items()},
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
        unseen = dataclasses.replace(
            model,
            capacity=model.max_batch or 1,
            mixes_requests=batching,
            hidden_steps=True,
            may_use_gpu=True,
            queue_refuses=True,
        )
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
        parameters={name: value for step in steps for name, value in step.parameters.items()},
        hidden_steps=any(step.hidden_steps for step in steps),
        nested=nested,
        stateless_outputs=frozenset(model.outputs) - _fed_by_state(config, steps),
        iterative=all(step.iterative for step in steps if step.sequence_slots),
        default_priority=max(step.default_priority for step in steps),
        lowest_priority=max(step.lowest_priority for step in steps),
        cached=model.cached or any(step.cached for step in steps),
        counts_requests=any(step.counts_requests for step in steps),
        may_use_gpu=any(step.may_use_gpu for step in steps),
        python=any(step.python for step in steps),
        queue_refuses=any(step.queue_refuses for step in steps),
        sees_requests_apart=next(
            (why_step_is_apart(step, model) for step in steps if step.sees_requests_apart), ""
        ),
        steps=tuple(
            {key: None for step in steps for key in (step.key, *step.steps) if key != model.key}
        ),
    )


def _stops(entry: Any) -> bool:
    return bool(entry.name.lower() == "stop" and entry.data_type == model_config_pb2.TYPE_BOOL)


def _refuses(queue_policy: Any) -> bool:
    timeout = queue_policy.default_timeout_microseconds or queue_policy.allow_timeout_override
    return bool(queue_policy.max_queue_size or timeout)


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
