site_name: pyro_amp
site_dir: build/docs
use_directory_urls: false
theme: readthedocs
hooks: [docs/hooks.py]
exclude_docs: "hooks.py\n__pycache__"
validation:
  anchors: warn
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # One line may describe two parameters, as in "args, kwargs".
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            heading_level: 3
            members: []  # docs/api.md names the public ones.
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
