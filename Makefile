PYTHON ?= python$(shell cat .python-version)
export PATH := $(PATH):$(CURDIR)/.redis/bin
# Seconds. The client of Hugging Face's hub fails to connect under a timeout of more than 24 days.
export HF_HUB_ETAG_TIMEOUT = 300

# Flower pins an older FastAPI, so it has an environment of its own, which also tests the server on that version.
BESIDE_FLOWER = tests/sdk/flower tests/service/api/test_sessions.py tests/service/api/test_errors.py

TYPESCRIPT = clients/typescript
NODE_MODULES = $(TYPESCRIPT)/node_modules/.package-lock.json

.PHONY: serve test quick lint typescript openapi bench redis

serve: redis .venv-serve/.installed
	.venv-serve/bin/gradwire serve $(FLAGS)

test: redis .venv/.installed .venv-flower/.installed
	.venv/bin/pytest -q -n 2 --dist loadfile --ignore tests/sdk/flower
	.venv-flower/bin/pytest -q $(BESIDE_FLOWER)

quick: .venv/.installed
	.venv/bin/pytest -q tests/workers/commands tests/workers/rules/test_settings.py tests/service/json tests/test_public_names.py

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

typescript: $(NODE_MODULES)
	npm --prefix $(TYPESCRIPT) run lint

openapi: .venv/.installed
	.venv/bin/python -m gradwire_service.api.openapi > openapi/openapi.json

bench: redis .venv/.installed .venv-flower/.installed $(NODE_MODULES)
	.venv/bin/python -m benchmarks

redis:
	@scripts/ensure-redis

$(NODE_MODULES): $(TYPESCRIPT)/package-lock.json
	npm --prefix $(TYPESCRIPT) ci --no-audit --no-fund

.venv-serve/.installed: EXTRAS = server
.venv/.installed: EXTRAS = dev
.venv-flower/.installed: EXTRAS = test,flower

%/.installed: pyproject.toml
	@command -v $(PYTHON) >/dev/null || { echo "gradwire needs $(PYTHON); install it, or set PYTHON to its path" >&2; exit 1; }
	$(PYTHON) -m venv $*
	$*/bin/pip install -q -e '.[$(EXTRAS)]'
	@touch $@
