"""Measuring the limits of real devices."""

import pytest
from jobs import add_job

import lab


def test_no_compiler_leaves_out_the_arithmetic_that_a_probe_counts(pair):
    device = lab.devices(pair)[1]
    lab.probe(device)
    most_per_cycle = 1024 * device.compute_units  # several times what any unit can do
    assert device.limits["flops"] < most_per_cycle * 10e9


def test_a_probe_measures_every_limit_and_later_timelines_carry_them():
    probe = lab.probe("cpu")
    assert (probe.table.drop(columns="duplex cost (%)") > 0).all().all()
    assert probe.table["duplex cost (%)"].between(0, 100).all()
    assert set(probe.transfers.path) == {"copy", "staged", "pinned"}
    limits = lab.run(add_job()[0], devices="cpu").devices[0].limits
    assert limits["link"] == pytest.approx(probe.table["link (GB/s)"].iloc[0] * 1e9)
    assert probe.figure()
    assert probe.table["link (GB/s)"].iloc[0] >= probe.transfers["GB/s"].max() * (1 - 1e-9)
