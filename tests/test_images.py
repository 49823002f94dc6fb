"""Images and samplers as a job's arguments."""

import numpy as np
import pytest
from jobs import job_of

import lab

SHIFT = """kernel void shift(read_only image2d_t a, sampler_t how, global float4 *y) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    y[at.y * get_global_size(0) + at.x] = read_imagef(a, how, at + (int2)(0, 5));
}"""
PAINT = """kernel void paint(write_only image2d_t a) {
    write_imagei(a, (int2)(get_global_id(0), get_global_id(1)), get_global_id(1));
}"""


@pytest.mark.parametrize("addressing", ["clamp_to_edge", "clamp"])
def test_an_image_that_is_read_goes_whole_to_each_device(pair, addressing):
    x, y = np.random.default_rng(0).integers(0, 256, (64, 32, 4), "u1"), np.zeros((64, 32, 4), "f4")
    job = job_of(SHIFT, (32, 64), [lab.Image(x), lab.Sampler(addressing=addressing), y])
    lab.verify(job, devices=pair)
    assert set(lab.run(job, devices=pair, share=0.5).chunks.device) == {0, 1}
    padded = np.pad(x, [(0, 5), (0, 0), (0, 0)], "constant" if addressing == "clamp" else "edge")
    assert np.allclose(y, padded[5:] / 255)


def test_a_job_that_writes_an_image_runs_on_one_device_and_keeps_the_other_pixels(pair):
    x = np.full((64, 32), -1, "i4")
    run = lab.run(job_of(PAINT, (16, 64), [lab.Image(x)]), devices=pair)
    assert len(set(run.chunks.device)) == 1
    assert any("writes the image 'a'" in note for note in run.notes)
    assert (x[:, :16] == np.arange(64)[:, None]).all()
    assert (x[:, 16:] == -1).all()


@pytest.mark.parametrize(
    ("kind", "shape", "at"),
    [
        ("image1d_t", (8,), "5"),
        ("image1d_buffer_t", (8,), "5"),
        ("image1d_array_t", (3, 8), "(int2)(5, 2)"),
        ("image2d_array_t", (2, 3, 8), "(int4)(5, 2, 1, 0)"),
        ("image3d_t", (2, 3, 8), "(int4)(5, 2, 1, 0)"),
    ],
)
def test_every_kind_of_image(device, kind, shape, at):
    source = (
        f"kernel void k(read_only {kind} a, global float *y) {{ *y = read_imagef(a, {at}).x; }}"
    )
    x, y = np.arange(np.prod(shape), dtype="f4").reshape(shape), np.zeros(1, "f4")
    lab.run(job_of(source, 1, [lab.Image(x), y]), devices=device)
    assert y[0] == x.flat[-3]


def test_an_array_of_rows_is_written(device):
    source = """kernel void k(write_only image1d_array_t a)
        { write_imagei(a, (int2)(get_global_id(0), 2), 7); }"""
    x = np.ones((3, 8), "i4")
    lab.verify(job := job_of(source, 4, [lab.Image(x)]), devices=device)
    lab.run(job, devices=device)
    assert x.tolist() == [[1] * 8, [1] * 8, [7] * 4 + [1] * 4]


def test_a_chain_passes_an_image_from_step_to_step(pair):
    total = """kernel void k(read_only image2d_t a, global int *y) {
        y[get_global_id(0)] = read_imagei(a, (int2)(3, get_global_id(0))).x + 1;
    }"""
    x, y = np.zeros((64, 32), "i4"), np.zeros(64, "i4")
    jobs = [job_of(PAINT, (32, 64), [lab.Image(x)]), job_of(total, 64, [lab.Image(x), y])]
    lab.run(lab.Chain(jobs), devices=pair, share=0.5)
    assert y.tolist() == list(range(1, 65))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lab.Image(np.zeros((4, 4, 3), "f4")), "1, 2 or 4 channels"),
        (lambda: lab.Image(np.zeros((4, 4), "f8")), "which no image does"),
        (lambda: lab.Image(np.zeros((4, 4), "i4")), "read_imagef gives undefined values"),
        (lambda: lab.Image(np.zeros((4, 4), "f4"), ("RGBA", "FLOAT")), "its format have 16"),
        (lambda: lab.Image(np.zeros((4, 4), "f4"), "pink"), "is not a pyopencl.ImageFormat"),
        (lambda: lab.Image([1.0]), "takes a numpy array"),
        (lambda: lab.Sampler(addressing="repeat"), "needs normalized=True"),
        (lambda: lab.Sampler(filter="cubic"), "'nearest', 'linear'"),
    ],
)
def test_an_image_or_a_sampler_that_cannot_be_is_refused_with_the_cause(make, message):
    with pytest.raises(lab.LabError, match=message):
        lab.run(job_of(SHIFT, (4, 4), [make(), lab.Sampler(), np.zeros(64, "f4")]), devices="cpu")
