MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
POOLING_MODELS := sentence-transformers/all-MiniLM-L6-v2 cross-encoder/ms-marco-MiniLM-L6-v2
READY := .venv/.ready
GPU_EXTRA := .venv/gpu-extra
# Only what is imported is compiled. In one cache, the releases of vLLM would evict each other.
GPU_PYTHON := PYTHONDONTWRITEBYTECODE= VLLM_CACHE_ROOT="$(CURDIR)/$(GPU_EXTRA)/cache" $(GPU_EXTRA)/bin/python
PYTEST := .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup --durations 20
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test test-fast lint bench census chaos bad-input soak scale check-install check-census check-gpu-extra check-programs check-endpoint check-slurm containers fixtures

demo: $(READY)
	.venv/bin/batchmill run examples/questions.jsonl -o answers.jsonl --model $(MODEL)
	@.venv/bin/python examples/show_answers.py answers.jsonl

test: fixtures
	$(PYTEST)

test-fast: fixtures
	$(PYTEST) -m "not slow"

lint: $(READY)
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# For example: make bench ARGS="prefixes unique --model Qwen/Qwen3-8B --scale 20"
bench: $(READY)
	.venv/bin/python -m benchmarks $(ARGS)

census: $(GPU_EXTRA)/.ready
	$(GPU_PYTHON) -m census $(ARGS)

check-census: ARGS = --check
check-census: census

chaos: fixtures
	HF_HUB_OFFLINE=1 .venv/bin/python -m tests.chaos.harness --rows 100000 --faults 50 --seed 1
	HF_HUB_OFFLINE=1 .venv/bin/python -m tests.chaos.programs --rows 20000 --faults 24 --seed 1

bad-input: fixtures
	HF_HUB_OFFLINE=1 .venv/bin/python -m tests.chaos.bad_input --rounds 300 --seed 1

soak: fixtures
	HF_HUB_OFFLINE=1 .venv/bin/python -m tests.chaos.soak --seconds 600 --seed 1

scale: $(READY)
	.venv/bin/python -m benchmarks.scale 100000 1000000

check-install: fixtures
	scripts/check_install $(MODEL)

# It downloads SmolLM2-1.7B, and takes minutes and 8 GB of memory.
check-programs: fixtures
	.venv/bin/pytest --capture=no tests/service/larger_model.py

check-endpoint: fixtures
	ENDPOINT_MODEL=$(MODEL) .venv/bin/pytest tests/workers/engines/endpoint/test_vllm_server.py

# These two need root on Debian, and install what they run.
containers: fixtures
	apt-get install --yes --quiet --no-install-recommends buildah debootstrap iproute2 podman runc
	.venv/bin/python -m tests.deploy.containers.image
	HF_HUB_OFFLINE=1 unshare --net .venv/bin/pytest --capture=no tests/deploy/containers/through_faults.py

check-slurm: fixtures
	apt-get install --yes --quiet --no-install-recommends iproute2 munge slurm-client slurmctld slurmd
	HF_HUB_OFFLINE=1 unshare --net .venv/bin/pytest --capture=no tests/service/under_slurm.py

check-gpu-extra: fixtures $(GPU_EXTRA)/.ready
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pytest -m "not engine" $(or $(ARGS),tests/gpu_extra tests/workers/engines)

# Tests reach nothing but loopback, so their servers and models are fetched first.
# transformers asks for each file by name, so it also works on a mirror that cannot list them.
fixtures: $(READY)
	scripts/setup_test_servers
	.venv/bin/python -m compileall -q batchmill router workers
	.venv/bin/python -c 'import transformers; transformers.pipeline("text-generation", "$(MODEL)")'
	.venv/bin/python -c 'import sys; from batchmill_workers.profile import locate; \
		[locate(name, weights=True) for name in sys.argv[1:]]' $(MODEL) $(POOLING_MODELS)

$(READY): pyproject.toml scripts/setup $(wildcard requirements/*)
	scripts/setup
	touch $@

$(GPU_EXTRA)/.ready: $(READY) scripts/setup_gpu_extra.py tests/gpu_extra/plugin/pyproject.toml
	.venv/bin/python scripts/setup_gpu_extra.py
	touch $@
