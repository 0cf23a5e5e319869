"""Runs one target under atheris: python -m fuzz TARGET [libFuzzer's options]. With no target, lists them."""

import sys
import zlib
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pgweir"]):
    from fuzz.all_targets import TARGETS
    from fuzz.growth import check_linear

TIMED_ONE_IN = 128  # inflating an input costs hundreds of plain runs

if len(sys.argv) < 2:
    print(*TARGETS)
    sys.exit()
function, examples = TARGETS[sys.argv[1]]
corpus = Path("build/fuzz", sys.argv[1])
corpus.mkdir(parents=True, exist_ok=True)
for number, example in enumerate(examples):
    (corpus / f"example-{number}").write_bytes(example)


def run(data):
    function(data)
    if zlib.crc32(data) % TIMED_ONE_IN == 0:
        check_linear(function, data)


atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", "-timeout=60", *sys.argv[2:]], run)
atheris.Fuzz()
