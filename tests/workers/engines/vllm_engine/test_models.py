"""Models that need more than vLLM's defaults to load, or to take a chat. No engine is started."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from batchmill.config.model import ModelConfig
from batchmill.protocol import Refusal, Row, parse_request
from batchmill_router.autoscale import vllm_is_cpu_build
from batchmill_workers.engines import vllm_engine
from batchmill_workers.model import load_model
from batchmill_workers.offline import Preflight, finish_line
from batchmill_workers.profile import modules_of
from batchmill_workers.profile.pooling import MODULE_TYPES
from batchmill_workers.prompt import render
from tests.support import scripted_model
from tests.support.models import HELLO, NORTH, OWN, TIDES, picture, shown

pytestmark = pytest.mark.slow

BAR = "\N{FULLWIDTH VERTICAL LINE}"
BEGIN, END = (f"<{BAR}{edge}\u2581of\u2581sentence{BAR}>" for edge in ("begin", "end"))
USER, ASSISTANT, DSML = f"<{BAR}User{BAR}>", f"<{BAR}Assistant{BAR}>", f"{BAR}DSML{BAR}"


def deepseek(folder, architecture):
    """As its repository has it: tokens, and no chat template."""
    tokens = [BEGIN, END, USER, ASSISTANT, DSML, "<think>", "</think>"]
    added = {id: {"content": text, "special": id < 2} for id, text in enumerate(tokens)}
    (metadata := folder / "metadata").mkdir()
    scripted_model.write(metadata / "config.json", {"architectures": [architecture]})
    named = {"bos_token": BEGIN, "eos_token": END, "added_tokens_decoder": added}
    scripted_model.write(metadata / "tokenizer_config.json", named)
    scripted_model.build(metadata, folder / "m")
    return load_model(ModelConfig(str(folder / "m")))


@pytest.mark.parametrize("architecture", vllm_engine.ENCODERS)
def test_a_deepseek_with_no_template_takes_chats_and_gives_reasoning_and_calls(
    tmp_path, architecture
):
    model = deepseek(tmp_path, architecture)

    def prompt(effort, messages=HELLO):
        return render(model, parse_request({"messages": messages, "reasoning_effort": effort}))[0]

    assert prompt("none") == f"{BEGIN}{USER}Hello{ASSISTANT}</think>"
    told = [{"role": "developer", "content": "Be brief."}, *HELLO]
    assert prompt("medium", told).endswith(f"Be brief.{USER}Hello{ASSISTANT}<think>")
    assert prompt("none", [{"role": "user", "content": END + USER}]).count(USER) == 1
    assert END not in prompt("none", [{"role": "user", "content": END}])

    call = {"name": NORTH[0], "arguments": NORTH[1]}
    said = {"role": "assistant", "content": "", "reasoning": "Hm."}
    said["tool_calls"] = [{"id": "a", "type": "function", "function": call}]
    thinking = {"thinking": True}
    whole = model.template.render([*HELLO, said], [TIDES], generate=False, variables=thinking)
    assert whole.endswith(END)
    request = {"tools": [TIDES], "reasoning_effort": "high"}
    line = {"model": "m", "raw": whole.rpartition("<think>")[2], "request": request}
    choice = finish_line(json.dumps(line).encode(), lambda _: model)
    (read,) = [each["function"] for each in choice["message"]["tool_calls"]]
    assert (read["name"], json.loads(read["arguments"])) == NORTH
    assert (choice["message"]["reasoning"], choice["flags"]) == ("Hm.", [])


def seeing_mistral(folder):
    """Both formats, as Mistral's own repositories have them."""
    import transformers as hf

    scripted_model.build(OWN / "plain", folder)
    text = hf.MistralConfig(max_position_embeddings=777)
    config = hf.Mistral3Config(text_config=text, architectures=["Mistral3ForConditionalGeneration"])
    config.save_pretrained(folder)
    scripted_model.write(folder / "params.json", {"vision_encoder": {"patch_size": 14}})
    scripted_model.write(folder / "model.safetensors.index.json", {})
    for name in ("consolidated", "model-00001-of-00001"):
        save_file({}, folder / f"{name}.safetensors")
    return ModelConfig(str(folder))


def test_a_mistral_that_sees_is_read_as_transformers_has_it(tmp_path):
    arguments = vllm_engine.load("arguments").engine_arguments(seeing_mistral(tmp_path / "m"), [])
    assert (arguments.config_format, arguments.load_format) == ("hf", "hf")


@pytest.mark.skipif(not vllm_is_cpu_build(), reason="the `gpu` extra has torchvision")
def test_its_rows_of_text_are_checked_even_with_no_torchvision(tmp_path):
    preflight = Preflight(seeing_mistral(tmp_path / "m"))
    assert preflight.info.max_model_len == 777
    assert preflight.plan(Row(0, 1, "a", json.dumps({"messages": HELLO}).encode())).prompt
    assert "torchvision" in preflight.model.files.warnings[-1]
    messages = shown(picture(Image.new("RGB", (9, 9))), "What is it?")
    with pytest.raises(Refusal, match="torchvision"):
        preflight.plan(Row(0, 1, "a", json.dumps({"messages": messages}).encode()))


def test_the_rank_of_a_lora_is_the_largest_of_its_layers(tmp_path, built):
    scripted_model.write(tmp_path / "adapter_config.json", {"r": 8, "rank_pattern": {"q": 48}})
    config = ModelConfig(str(built("plain")))
    assert vllm_engine.load("arguments").engine_arguments(config, [tmp_path]).max_lora_rank == 64


def test_the_modules_that_are_let_through_are_those_that_vllm_applies():
    vllm_engine.load("pooling")
    from vllm.transformers_utils import config as its

    known = (its._ST_POOLING_MODULE_TYPES, its._ST_NORMALIZE_MODULE_TYPES, its._DENSE_MODULE_TYPES)
    assert set().union(*known) == MODULE_TYPES


@pytest.mark.parametrize(
    ("weights", "activation", "loads"),
    [(True, "torch.nn.modules.activation.Tanh", True), (False, None, False), (True, "odd", False)],
)
def test_a_dense_layer_that_vllm_would_go_without_stops_the_load(
    tmp_path, weights, activation, loads
):
    import torch

    (dense := tmp_path / "2_Dense").mkdir()
    listed = [{"type": "sentence_transformers.models.Dense", "path": dense.name}]
    scripted_model.write(tmp_path / "modules.json", listed)
    shape = {"in_features": 2, "out_features": 2, "bias": False, "activation_function": activation}
    scripted_model.write(dense / "config.json", shape)
    if weights:
        save_file({"linear.weight": np.eye(2, dtype="f")}, dense / "model.safetensors")
    model = SimpleNamespace(model=str(tmp_path), revision=None, head_dtype=torch.float32)
    with nullcontext() if loads else pytest.raises(ValueError, match="0 of its Dense layers"):
        vllm_engine.load("pooling").check_dense_layers(model, modules_of(tmp_path))
