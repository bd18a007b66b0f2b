"""Makes the README the site's first page, and brings in the source files that pages link to."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    for pattern in ("README.md", "examples/*.py", "benchmarks/*.py"):
        for path in ROOT.glob(pattern):
            name = path.relative_to(ROOT).as_posix()
            files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **context):
    """Links are written for the repository, where the pages lie one folder below the README."""
    return markdown.replace("](../", "](").replace("](docs/", "](")
