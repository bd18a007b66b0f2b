"""Apply the series to a Pyro tree: all of it, or nothing. Needs git."""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent


def apply_series(tree: Path, count: int | None = None) -> list[str]:
    names = (HERE / "series").read_text().split()[:count]
    texts = [(HERE / name).read_text() for name in names]
    touched = sorted({path for text in texts for path in re.findall(r"^--- a/(.+)$", text, re.M)})
    if missing := [path for path in touched if not (tree / path).is_file()]:
        raise ValueError(f"{tree} has no {missing[0]}. Pass the folder that holds `pyro/`.")
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder)
        for path in touched:
            (trial / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(tree / path, trial / path)
        subprocess.run(["git", "init", "-q"], cwd=trial, check=True)
        for name in names:
            command = ["git", "apply", str(HERE / name)]
            result = subprocess.run(command, cwd=trial, capture_output=True, text=True)
            if result.returncode:
                raise ValueError(
                    f"{name} does not fit {tree}:\n{result.stderr}"
                    "The series is for pyro-ppl 1.9.2, and applies once."
                )
        originals = {path: (tree / path).read_bytes() for path in touched}
        written = []
        try:
            for path in touched:
                with open(tree / path, "wb") as file:
                    written.append(path)
                    file.write((trial / path).read_bytes())
        except BaseException:
            for path in written:
                (tree / path).write_bytes(originals[path])
            raise
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tree", type=Path, help="a Pyro checkout, or the site-packages it is in")
    parser.add_argument("--first", type=int, metavar="N", help="apply only the first N patches")
    options = parser.parse_args()
    if shutil.which("git") is None:
        sys.exit("This needs git. Install it and try again.")
    try:
        print(f"Applied {len(apply_series(options.tree, options.first))} patches.")
    except (ValueError, OSError) as error:
        sys.exit(f"Nothing was changed. {error}")


if __name__ == "__main__":
    main()
