"""What counts as another model, for a cache."""

import json
from pathlib import Path

import pytest

from batchmill.config import ModelConfig
from batchmill.config.model import ProfileConfig
from batchmill_workers.profile import identity_of


def identity(**config):
    return identity_of(ModelConfig(".", **config), Path())


def test_a_change_to_one_small_tensor_of_large_weights_or_to_the_code_is_seen():
    offsets = {"norm": [1 << 20, (1 << 20) + 64], "rest": [2 << 20, 5 << 30]}
    tensors = {name: {"data_offsets": its} for name, its in offsets.items()}
    header = json.dumps(tensors | {"__metadata__": {"format": "pt"}}).encode()
    seen = []
    with Path("model.safetensors").open("wb", buffering=0) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(6 << 30)
        seen.append(identity())
        file.seek(8 + len(header) + offsets["norm"][0])
        file.write(b"tuned")
        seen.append(identity())
    Path("modeling.py").write_text("changed")
    seen.append(identity())
    Path("model.safetensors").unlink()
    assert len({each.key for each in seen}) == 3


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        ({"engine": {"max_num_seqs": 3, "max_model_len": 9}, "aliases": ["a"]}, []),
        ({"profile": ProfileConfig(tool_parser="json")}, []),
        ({"engine": {"quantization": "fp8"}}, ["the engine's arguments"]),
        ({"profile": ProfileConfig(extra_eos=[7])}, ["the profile"]),
        ({"profile": ProfileConfig(prompts={"query": "q: "})}, ["the profile"]),
        ({"profile": ProfileConfig(chat_template="{{ messages }}")}, ["the chat template"]),
        ({"defaults": {"top_k": 2}}, ["the model's defaults"]),
    ],
)
def test_each_setting_is_in_its_own_part(config, changes):
    assert identity(**config).changes_from(identity()) == changes


def test_a_template_in_a_file_counts_by_its_text():
    def with_template(name, text):
        Path(name).write_text(text)
        return identity(profile=ProfileConfig(chat_template=name))

    assert (
        with_template("a.j2", "one") == with_template("b.j2", "one") != with_template("b.j2", "2")
    )


def test_the_order_of_a_default_schemas_fields_counts():
    def with_fields(*names):
        schema = {"properties": {name: {} for name in names}}
        return identity(defaults={"structured_outputs": {"json": schema}})

    assert with_fields("reason", "label") != with_fields("label", "reason")
