MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
READY := .venv/.ready
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test test-fast lint check-install model

demo: $(READY)
	.venv/bin/batchmill run examples/questions.jsonl -o answers.jsonl --model $(MODEL)
	@.venv/bin/python examples/show_answers.py answers.jsonl

test: model
	.venv/bin/pytest

test-fast: model
	.venv/bin/pytest -m "not slow"

lint: $(READY)
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

check-install: model
	.venv/bin/python scripts/check_gpu_extra.py
	scripts/check_install $(MODEL)

# Tests reach nothing but loopback, so their model is fetched first.
model: $(READY)
	.venv/bin/python -c 'from batchmill_workers.source import locate; locate("$(MODEL)", weights=True)'

$(READY): pyproject.toml scripts/setup $(wildcard requirements/*)
	scripts/setup
	touch $@
