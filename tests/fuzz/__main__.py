"""Runs one target under atheris: python -m fuzz TARGET [libFuzzer's options]. With no target, lists them."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pgweir"]):
    from fuzz.targets import TARGETS

if len(sys.argv) < 2:
    print(*TARGETS)
    sys.exit()
function, examples = TARGETS[sys.argv[1]]
corpus = Path("build/fuzz", sys.argv[1])
corpus.mkdir(parents=True, exist_ok=True)
for number, example in enumerate(examples):
    (corpus / f"example-{number}").write_bytes(example)
atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", "-timeout=5", *sys.argv[2:]], function)
atheris.Fuzz()
