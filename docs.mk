# The site's targets, which the Makefile includes.

.PHONY: docs serve-docs

# The theme's notice of its successor would bury the build's warnings.
docs serve-docs: export NO_MKDOCS_2_WARNING = 1

# Into site/. A broken link or anchor fails it.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build $(ARGS)

# A browser runs the search only on a site that is served.
serve-docs: $(VENV)/.docs
	$(BIN)/mkdocs serve $(ARGS)

# The slow tests build the site.
test-all: $(VENV)/.docs

$(VENV)/.docs: docs/requirements.txt pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing rlnn and the site's generator into $(VENV)"
	$(PIP) --requirement docs/requirements.txt --editable '.[conformance,train]'
	@touch $@
