"""Our logits processors under the real interfaces of both of vLLM's runners, on CPU tensors."""

import contextlib
import random

import pytest

from batchmill.config import ModelConfig
from batchmill_router.autoscale import vllm_is_cpu_build
from batchmill_workers.engines import Sampling, TopPDecay, vllm_engine
from batchmill_workers.engines.vllm_engine.sampler_args import (
    LogitsFile,
    arguments_for,
    processors_for,
)

pytestmark = pytest.mark.slow

VOCABULARY, SLOTS, CONTEXT = 12, 80, 48
CONFIG = ModelConfig("m", controls=["top_p_decay"])


class V2:
    """The GPU's runner keeps each sequence in a slot, and orders a step's rows as it likes."""

    def __init__(self):
        import torch
        from vllm.v1.worker.gpu.sample.logits_processor import build_custom_logits_processors
        from vllm.v1.worker.gpu.states import RequestState

        self.states = RequestState(SLOTS, CONTEXT, 64, 0, VOCABULARY, torch.device("cpu"))
        self.states.all_token_ids.gpu.random_(VOCABULARY)  # as earlier sequences leave it
        names = processors_for(CONFIG, is_v2=True)
        (self.processor,) = build_custom_logits_processors(None, self.states, False, names)

    def sample_from(self, logits, rows):
        import numpy as np
        import torch
        from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

        slots = np.array(random.sample(range(SLOTS), len(rows)))
        lengths = np.array([len(prompt + output) for _, prompt, output in rows])
        for slot, length, (parameters, prompt, output) in zip(slots, lengths, rows, strict=True):
            self.states.all_token_ids.gpu[slot, :length] = torch.tensor(prompt + output)
            assert self.processor.add_request(int(slot), parameters) == bool(parameters.extra_args)
        self.processor.apply_staged_writes()
        mapping, last = torch.tensor(slots), torch.tensor(lengths - 1)
        fed = self.states.all_token_ids.gpu[mapping, last]
        context = LogitsContext(mapping, mapping, slots, torch.zeros_like(last), fed, last, lengths)
        return self.processor.apply(logits, context) / temperatures(rows)


class V1:
    """The CPU's runner tells of each change to its batch, and extends the outputs in place."""

    def __init__(self):
        import torch
        from vllm.v1.sample.logits_processor import LogitsProcessors, _load_custom_logitsprocs

        kinds = _load_custom_logitsprocs(processors_for(CONFIG, is_v2=False))
        self.processors = LogitsProcessors(kind(None, torch.device("cpu"), False) for kind in kinds)
        self.size = 0

    def sample_from(self, logits, rows):
        from vllm.v1.sample.logits_processor import BatchUpdate, MoveDirectionality

        swapped, outputs = rows[::-1], [[] for _ in rows]
        added = [(at, *row[:2], outputs[at]) for at, row in enumerate(swapped)]
        swaps = [(at, len(rows) - 1 - at, MoveDirectionality.SWAP) for at in range(len(rows) // 2)]
        for processor in self.processors.all:
            processor.update_state(
                BatchUpdate(len(rows), range(len(rows), self.size), added, swaps)
            )
        for output, row in zip(outputs, swapped, strict=True):
            output += row[2]
        self.size = len(rows)
        for processor in self.processors.non_argmax_invariant:
            logits = processor.apply(logits)
        logits /= temperatures(rows)
        for processor in self.processors.argmax_invariant:
            logits = processor.apply(logits)
        return logits


def temperatures(rows):
    import torch

    return torch.tensor([[parameters.temperature] for parameters, _, _ in rows])


@pytest.fixture(params=[V1, V2] if vllm_is_cpu_build() else [V2])
def runner(request, monkeypatch):
    vllm_engine.load("processors")
    from vllm.v1.worker.cpu.buffer_utils import UvaBuffer

    for kind in ("UvaBuffer", "NonUvaBuffer"):  # which are pinned, or on the GPU
        monkeypatch.setattr(f"vllm.v1.worker.gpu.buffer_utils.{kind}", UvaBuffer)
    return request.param()


def row_for(sampling, prompt, output, file=""):
    """A sequence as the sampler's process gets it."""
    from vllm import SamplingParams
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    extra = arguments_for(sampling, len(prompt), file)
    sent = MsgpackEncoder().encode(
        SamplingParams(temperature=sampling.temperature, extra_args=extra)
    )
    return (
        MsgpackDecoder(SamplingParams).decode(sent),
        [0] * sampling.num_virtual_tokens + prompt,
        output,
    )


def by_transformers(logits, sampling, prompt, output):
    """The tokens that are left, with `top_p` worked out one token at a time."""
    import torch
    from transformers import generation

    top_p = sampling.top_p
    for token in (prompt[len(prompt) - sampling.written :] + output) if sampling.decay else ():
        decayed = max(top_p * sampling.decay.factor, sampling.decay.least)
        top_p = sampling.top_p if token in sampling.decay.reset_ids else decayed
    steps = [generation.NoRepeatNGramLogitsProcessor(sampling.ngram)] if sampling.ngram else []
    steps.append(generation.TemperatureLogitsWarper(sampling.temperature))
    ids, scores = torch.tensor([prompt + output]), logits[None].clone()
    steps += filters(sampling)
    if sampling.decay and top_p < 1:
        steps.append(generation.TopPLogitsWarper(top_p))
    return generation.LogitsProcessorList(steps)(ids, scores)[0]


def filters(sampling):
    from transformers import generation

    top_k = generation.TopKLogitsWarper(sampling.top_k or VOCABULARY)
    return [generation.MinPLogitsWarper(sampling.min_p), top_k]


def random_sequence(draw):
    prompt, output = (draw.choices(range(4), k=draw.randint(least, 20)) for least in (1, 0))
    decay = TopPDecay(
        draw.uniform(0.5, 1), draw.choice([0, 0.4]), draw.sample(range(6), draw.randrange(3))
    )
    sampling = Sampling(
        max_tokens=9,
        stop_token_ids=[],
        temperature=draw.choice([0.5, 1.0, 2.0]),
        top_p=draw.choice([1.0, 0.9]),
        top_k=draw.choice([0, 5]),
        min_p=draw.choice([0.0, 0.1]),
        ngram=draw.choice([0, 0, 1, 2, 3, 5, 45]),
        decay=draw.choice([None, decay]),
        virtual_tokens=draw.choice([None, [[0.0]] * 3]),
        written=draw.choice([0, len(prompt) - 1]),
    )
    return sampling, prompt, output


def test_bans_and_decay_leave_the_tokens_that_transformers_does(runner):
    import torch

    draw = random.Random(0)
    for size in (SLOTS, 1, 7, SLOTS):
        sequences = [random_sequence(draw) for _ in range(size)]
        logits = torch.randn(size, VOCABULARY, generator=torch.Generator().manual_seed(size))
        found = runner.sample_from(logits.clone(), [row_for(*each) for each in sequences])
        for given, left, sequence in zip(logits, found[:, None], sequences, strict=True):
            for own in filters(sequence[0]):  # which vLLM applies next
                left = own(None, left)
            torch.testing.assert_close(
                left[0], by_transformers(given, *sequence), msg=str(sequence)
            )


def test_logits_reach_their_file_unless_the_row_is_gone(runner):
    import torch

    logits, plain = torch.randn(3, VOCABULARY), Sampling(1, [], temperature=0.5)
    with contextlib.closing(LogitsFile(VOCABULARY)) as file:
        rows = [row_for(plain, [1], [], path) for path in ("", file.path, f"{file.path}.gone")]
        assert torch.equal(runner.sample_from(logits.clone(), rows), logits / 0.5)
        assert file.read() == logits[1].numpy().tobytes()
