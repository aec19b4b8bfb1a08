site_name: rlnn
site_description: Reinforcement-learning building blocks for PyTorch, JAX and MLX
use_directory_urls: false
exclude_docs: |
  /generator/
  /requirements.txt
hooks: [docs/generator/hooks.py]
watch: [README.md]

# Every warning fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # The theme's own come from another host.
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]

plugins:
  - search:
      # Underscores stay inside a word, so that a name is found whole.
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)'

markdown_extensions:
  - attr_list
  - md_in_html
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      # As GitHub makes anchors, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/swap-backends.md
      - tutorials/find-a-gae-bug.md
      - tutorials/own-environment.md
      - tutorials/use-a-tool.md
      - tutorials/new-algorithm.md
      - tutorials/add-a-backend.md
  - Guides:
      - guides/from-sb3.md
      - guides/from-cleanrl.md
      - guides/from-trl.md
      - guides/not-learning.md
  - Manual:
      - Building blocks:
          - backends.md
          - reference/advantages.md
          - reference/groups.md
          - reference/policy-losses.md
          - reference/value-losses.md
          - reference/kl.md
          - reference/preferences.md
          - reference/distillation.md
          - reference/controllers.md
          - reference/tokens.md
          - reference/distributions.md
      - Other libraries:
          - embedding.md
          - dialects.md
          - audit.md
      - Checks:
          - conformance.md
          - new-backend.md
      - Environments:
          - training.md
          - environments.md
          - networks.md
          - runs.md
          - experiments.md
      - Language models:
          - language-models.md
          - models.md
          - data.md
          - prompts.md
          - rewards.md
          - agents.md
          - post-training.md
          - dataflow.md
          - memory.md
      - Scaling up:
          - distributed.md
          - large-models.md
          - sampling-server.md
      - architecture.md
  - API: api/
  - Settings: settings/
  - Benchmarks: benchmarks.md
