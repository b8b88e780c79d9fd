site_name: vlkernels
site_description: Long-video reinforcement learning with each prompt run once
site_dir: build/site
use_directory_urls: false # so that the built site opens from disk
strict: true
watch: [README.md, CONTRIBUTING.md, vlkernels]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # the source is only read, so the build needs neither torch nor a host
            docstring_section_style: list
            docstring_options:
              warn_unknown_params: false # one line may describe several arguments
              warn_missing_types: false
              returns_multiple_items: false
              returns_named_value: false
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Start: index.md
  - how-it-works.md
  - Trainers:
      - trainers.md
      - trl.md
      - verl.md
      - ms-swift.md
      - slime.md
      - nemo-rl.md
      - trinity.md
      - sft.md
  - In Python:
      - models.md
      - video.md
      - datasets.md
      - rollouts.md
      - context-parallelism.md
      - qwen3.5.md
      - other-models.md
      - megatron.md
  - Fitting a run:
      - planner.md
      - memory.md
      - troubleshooting.md
  - Reference:
      - glossary.md
      - attention.md
      - architectures.md
      - commands.md
      - api.md
      - performance.md
  - Project:
      - extending.md
      - CONTRIBUTING.md
      - CHANGELOG.md
