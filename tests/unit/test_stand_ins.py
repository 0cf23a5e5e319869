"""What a serving process does without a library, compared with what the library does."""

import datetime
import hashlib
import math
import os
import random
from types import SimpleNamespace

import click
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, padding, rsa
from prometheus_client import Metric, ProcessCollector, generate_latest

from pgweir.cli import commands
from pgweir.cli.serve import read_flags
from pgweir.metrics.process import PROCESS_METRICS, read_process
from pgweir.metrics.text_format import heading, sample_lines
from pgweir.net.certificates import end_point_hash, first_certificate


def given(flags):
    return {name: value for name, value in flags.items() if value is not None}


def test_flags_are_read_as_click_reads_them():
    dice, read = random.Random(0), 0
    every = [flag for each in commands.serve.params for flag in each.opts + each.secondary_opts if flag != "url"]
    usual = "--listen --listen=a=b --pool-size --pool-size= -c --pool-pre-ping --no-pool-pre-ping 5 a=b".split()
    odd = ["", "-", "--", "-1", "-cfile", "-c=file", "--help", "--pool", "--log-stats=1", "--no-pool-size"]
    for flag in every:
        assert read_flags([flag, "5"]) is not None
        for _ in range(5):
            arguments = [dice.choice(dice.choice([[flag], usual, usual, odd])) for _ in range(dice.randint(0, 5))]
            if (flags := read_flags(arguments)) is not None:
                read += 1
                assert flags == given(commands.serve.make_context("serve", list(arguments)).params), arguments
    assert read > len(every)


@pytest.mark.parametrize("arguments", [["--pool"], ["a", "b"], ["--pool-size"], ["--log-stats=1"]])
def test_mistaken_flags_are_left_to_click(arguments):
    assert read_flags(arguments) is None
    with pytest.raises(click.UsageError):
        commands.serve.make_context("serve", arguments)


@pytest.mark.parametrize("kind", ["gauge", "counter", "histogram"])
def test_metrics_are_written_as_by_prometheus_client(kind):
    numbers = [0, True, -3, 0.1, 1e-7, 999999.5, 1e6, 1e7, 1234567.25, -1e7, 10**15, 1e16, 1.5e22, math.inf, math.nan]
    labels = [(), (("user", 'a"\\\n\té'), ("database", ""))]
    samples = [("_sum" * (kind == "histogram"), each, number) for each in labels for number in numbers]
    metric = Metric("name", text := 'A "b" \\ c\nd.', kind)
    for suffix, each, number in samples:
        metric.add_sample("name" + ("_total" if kind == "counter" else suffix), dict(each), number)
    expected = generate_latest(SimpleNamespace(collect=lambda: [metric]))
    assert heading("name", kind, text) + sample_lines("name", kind, samples) == expected


@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="needs /proc")
def test_process_metrics_are_those_of_prometheus_client():
    theirs, ours = ProcessCollector(registry=None).collect(), read_process()
    assert {each.name: (each.type, each.documentation) for each in theirs} == PROCESS_METRICS
    assert ours == pytest.approx({each.name: each.samples[0].value for each in theirs}, rel=0.2)


def test_a_certificate_is_bound_by_the_hash_of_its_signature():
    by_rsa, by_curve = rsa.generate_private_key(65537, 2048), ec.generate_private_key(ec.SECP256R1())
    sizes = [hashes.SHA224(), hashes.SHA256(), hashes.SHA384(), hashes.SHA512()]
    cases = [(key, algorithm, None) for key in (by_rsa, by_curve) for algorithm in sizes]
    cases += [
        (by_rsa, sizes[2], padding.PSS(padding.MGF1(sizes[2]), 48)),
        (ed25519.Ed25519PrivateKey.generate(), None, None),
    ]
    name, now = x509.Name.from_rfc4514_string("CN=test"), datetime.datetime.now(datetime.UTC)
    for key, algorithm, pad in cases:
        certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now).sign(
            key, algorithm, rsa_padding=pad
        )
        der, pem = map(certificate.public_bytes, (serialization.Encoding.DER, serialization.Encoding.PEM))
        assert first_certificate(b"a comment\n" + pem.replace(b"\n", b"\r\n") + pem) == der
        assert end_point_hash(der) == (hashlib.new(algorithm.name, der).digest() if algorithm else b"")
    assert end_point_hash(b"") == end_point_hash(b"\x30\xff") == b""
