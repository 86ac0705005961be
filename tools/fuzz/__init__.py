"""Coverage-guided fuzzing of Radioscape's parsers. A target NAME is a pair of functions in one public module:

- `generate_NAME_seeds(directory)` yields valid inputs as bytes;
- `fuzz_NAME(data, directory)` parses `data` as the product does. It may raise only `InputError`.
"""

import re
from pathlib import Path

# Targets are found without importing them, because atheris instruments a module on its first import.
MODULES_BY_TARGET = {
    target_name: f"{__name__}.{path.stem}"
    for path in sorted(Path(__file__).parent.glob("[!_]*.py"))
    for target_name in re.findall(r"^def fuzz_(\w+)", path.read_text(), re.MULTILINE)
}
