import io
import wave

import numpy as np
from PIL import Image

from gateway.config.settings import Probe
from gateway.health import samples
from gateway.health.supplied import SuppliedProbe
from gateway.tensors.model import Model, TensorSpec, WarmupInput
from gateway.tensors.tensor import Reply, Tensor, raw


def model(*specs, **more):
    return Model("m", "1", {spec.name: spec for spec in specs}, {}, **more)


def generate(model, sample, **options):
    return {t.name: t for t in samples.generated_request(model, sample, **options).inputs}


def test_the_warm_up_sample_comes_first_and_files_only_where_an_input_could_take_one():
    warm = model(TensorSpec("X", "FP32", (-1,)), warmup={"X": WarmupInput((7,))})
    assert samples.kinds_for(warm) == ["warmup", "zeros", "ones"]
    assert generate(warm, "warmup")["X"].shape == (7,)
    for spec in TensorSpec("F", "BYTES", (1,)), TensorSpec("F", "UINT8", (-1,)):
        assert samples.kinds_for(model(spec)) == ["zeros", "ones", "jpeg", "png", "wav"]


def test_the_files_can_be_read_and_differ_each_time_for_a_cached_model():
    cached = model(TensorSpec("F", "UINT8", (-1,)), cached=True)

    def file(kind):
        tensor = generate(cached, kind)["F"]
        assert tensor.shape == (tensor.size,)
        return io.BytesIO(tensor.data())

    for kind in ("jpeg", "png"):
        assert np.array(Image.open(file(kind))).shape == (32, 32, 3)
    with wave.open(file("wav")) as sound:
        assert len(sound.readframes(10**6)) == 8000
    assert file("jpeg").read() != file("jpeg").read()


def test_a_text_generator_is_asked_for_one_token_even_where_that_input_is_optional():
    generator = model(
        TensorSpec("text_input", "BYTES", (1,)),
        TensorSpec("max_tokens", "INT32", (1,)),
        TensorSpec("sampling_parameters", "BYTES", (1,), optional=True),
        TensorSpec("stream", "BOOL", (1,), optional=True),
    )
    tensors = generate(generator, "zeros")
    assert tensors["max_tokens"].array().tolist() == [1]
    assert tensors["sampling_parameters"].elements() == [b'{"max_tokens": 1}']
    assert "stream" not in tensors
    assert generate(generator, "zeros", one_token=False).keys() == {"text_input", "max_tokens"}


def test_a_callers_shapes_bring_its_optional_inputs_and_one_row():
    batching = model(
        TensorSpec("X", "FP32", (-1,), batched=True),
        TensorSpec("MASK", "BOOL", (-1,), batched=True, optional=True),
    )
    tensors = generate(batching, 'ones {"MASK":[64],"X":[64]}')
    assert [tensor.shape for tensor in tensors.values()] == [(1, 64), (1, 64)]
    assert tensors["X"].array().all()


def test_integers_for_a_cached_model_are_new_each_time_and_as_small_as_can_be():
    for dims, largest in ((-1,), 1), ((4,), 31), ((1,), 2**20):
        cached = model(TensorSpec("IDS", "INT32", dims), cached=True)
        assert samples.needs_random_integers(cached, "zeros")
        sent = [generate(cached, "zeros", random_integers=True)["IDS"].array() for _ in range(20)]
        assert len({ids.tobytes() for ids in sent}) > 15 and np.max(sent) <= largest
    assert not samples.needs_random_integers(
        model(TensorSpec("X", "FP32", (1,)), cached=True), "zeros"
    )


def test_a_supplied_probe_judges_values_and_not_the_datatype_that_they_come_in():
    """Triton lets a Python model give another one than its config names."""
    declared = Model("m", "1", {}, {"Y": TensorSpec("Y", "FP32", (2,))})
    probe = SuppliedProbe("m", Probe(outputs={"Y": [1, 2]}))

    def fault(*values):
        found = Tensor("Y", "FP64", (2,), [raw(np.array(values, np.float64))])
        return probe.fault(declared, Reply("1", [found]))

    assert fault(1, 2) is None and 'output "Y"' in fault(1, 3)
