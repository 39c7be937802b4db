"""What stops the start. tests/examples compares the results with sentence-transformers' own."""

import numpy as np
import pytest

from gateway.config.settings import Settings
from gateway.config.text import TextOfModel
from gateway.doctor.text import examine_text
from gateway.errors import SetupError
from gateway.text.assets import load
from tests.text.samples import write_modules

MEAN = "Pooling", {"word_embedding_dimension": 4, "pooling_mode_mean_tokens": True}
BOTH = "Pooling", {"embedding_dimension": 4, "pooling_mode": ["cls", "mean"]}


def dense(takes, **more):
    config = {"in_features": takes, "out_features": 2, "bias": False, **more}
    return "Dense", config, {"linear.weight": np.ones((2, takes), np.float16)}


@pytest.mark.parametrize(
    ("modules", "files", "phrase"),
    [
        ([MEAN, ("Router", {})], {}, 'modules.json has the module "Router"'),
        ([("WeightedLayerPooling", {}), MEAN], {}, '"WeightedLayerPooling" before Pooling'),
        ([], {"modules": [{"type": "custom_st.Transformer", "path": ""}]}, "custom_st.Transformer"),
        ([], {"modules": {"a": 1}}, "must list objects"),
        ([("Pooling", {"pooling_mode": "median"})], {}, 'pooling_mode "median"'),
        ([("Pooling", {"pooling_mode_attention": True})], {}, "pooling_mode_attention"),
        ([MEAN, dense(4, activation_function="torch.nn.Mish")], {}, "torch.nn.Mish"),
        ([MEAN, dense(4, activation_function="my.Tanh")], {}, "my.Tanh"),
        ([MEAN, dense(4, module_output_name="scores")], {}, "module_output_name"),
        ([MEAN, dense(4, bias=True)], {}, "no floats linear.bias"),
        ([MEAN, dense(4)[:2]], {}, "cannot read .*2_Dense/model.safetensors"),
        ([MEAN, dense(4), dense(4)], {}, "do not fit"),
        ([], {"sentence_bert_config": {"transformer_task": "fill-mask"}}, "transformer_task"),
        ([], {"sentence_bert_config": {"modality_config": {"message": {}}}}, "modality_config"),
        ([], {"sentence_bert_config": {"tokenizer_name_or_path": "a"}}, "tokenizer_name_or_path"),
        (
            [],
            {"sentence_bert_config": {"processing_kwargs": {"text": {"padding": "max_length"}}}},
            "processing_kwargs",
        ),
        (
            [],
            {"sentence_bert_config": {"tokenizer_args": {"add_eos_token": True}}},
            "add_eos_token",
        ),
        ([MEAN], {"tokenizer_config": {"auto_map": {"AutoTokenizer": ["a.B"]}}}, "auto_map"),
        ([], {"config_sentence_transformers": {"prompts": {"q": "\ud800"}}}, "not valid JSON"),
        ([], {"config_sentence_transformers": {"default_prompt_name": "q"}}, "default_prompt_name"),
        ([], {"config": {"sbert_ce_default_activation_function": "torch.nn.ELU"}}, "torch.nn.ELU"),
    ],
)
def test_what_cannot_be_honoured_stops_the_start_with_its_name(tmp_path, modules, files, phrase):
    folder = write_modules(tmp_path, *modules, **files)
    with pytest.raises(SetupError, match=rf"^models\.m\.tokenizer: .*{phrase}"):
        load("m", TextOfModel(tokenizer=folder))
    assert load("m", TextOfModel(tokenizer=folder, task="chat")).tokenizer


def test_a_pooling_that_does_not_fit_the_layers_stops_the_start(tmp_path):
    folder = write_modules(tmp_path, BOTH, dense(8))
    assert load("m", TextOfModel(tokenizer=folder)).recipe.pooling.width(4) == 2
    with pytest.raises(SetupError, match="take vectors of 8 values, and pooling: cls gives 4"):
        load("m", TextOfModel(tokenizer=folder, pooling="cls"))


def test_only_an_encoder_is_held_to_its_positions(tmp_path):
    folder = write_modules(
        tmp_path, config={"max_position_embeddings": 12, "model_type": "roberta"}
    )
    assets = load("m", TextOfModel(tokenizer=folder))
    assert (assets.encoder_limit, assets.limit) == (10, 20)


def test_doctor_names_each_setting_that_contradicts_the_files(tmp_path):
    whole = {"prompts": {"q": "query: "}, "default_prompt_name": "q"}
    text = {"tokenizer": write_modules(tmp_path, MEAN, config_sentence_transformers=whole)}
    agrees = text | {"pooling": "mean", "prompt": "query: ", "truncate": "end"}
    differs = text | {"pooling": "last", "prompt": "", "max_input_tokens": 9}
    findings = examine_text(Settings(models={"agrees": agrees, "differs": differs}))
    assert [(each.check, each.found.partition(" in ")[0]) for each in findings] == [
        ("model differs", 'pooling is "last", which overrides "mean"'),
        ("model differs", 'prompt is "", which overrides "query: "'),
        ("model differs", 'max_input_tokens is "9", which overrides "20"'),
    ]


def test_tokens_that_only_the_smaller_files_name_are_added(tmp_path):
    config = {"additional_special_tokens": ["<y>"]}
    folder = write_modules(tmp_path, added_tokens={"<x>": 12}, tokenizer_config=config)
    assert load("m", TextOfModel(tokenizer=folder)).tokenizer.encode("a<x><y>").tolist() == [
        4,
        12,
        13,
    ]
