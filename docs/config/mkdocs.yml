site_name: retry-policy
docs_dir: ..
site_dir: ../../site
exclude_docs: |
  /config/
  __pycache__/
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../../src]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            inherited_members: true
            filters: ["!^_"]
nav:
  - index.md
  - Learning: [tutorial.md, recipes.md, why.md]
  - Using it: [options.md, rules.md, hints.md, idempotency.md, callables.md, observing.md, testing.md]
  - Going further: [pacing.md, durability.md, stores.md, clients.md, libraries.md]
  - Choosing: [comparison.md, migrating.md, figures.md]
  - Reference: [api.md, architecture.md, changelog.md]
