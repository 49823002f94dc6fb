"""Captured launches of SPIR-V: a small module of our own, and SYCL programs."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from test_captured_jobs import buffer_of, queue_on

import lab
from lab.devices import quirks
from lab.records.names import demangled

pytestmark = pytest.mark.parametrize("recorder", ["layer"], indirect=True)
OWN = "the program's own result"
MODULE = """
    OpCapability Addresses
    OpCapability Linkage
    OpCapability Kernel
    OpCapability Int64
    OpMemoryModel Physical64 OpenCL
    OpEntryPoint Kernel %kernel "_ZTSZ4mainE4bump" %ids
    OpName %ids "__spirv_BuiltIn{built_in}"
    OpDecorate %ids BuiltIn {built_in}
    OpDecorate %ids Constant
    OpDecorate %ids LinkageAttributes "__spirv_BuiltIn{built_in}" Import
%long = OpTypeInt 64 0
%int = OpTypeInt 32 0
%void = OpTypeVoid
%long3 = OpTypeVector %long 3
%input = OpTypePointer Input %long3
%pointer = OpTypePointer CrossWorkgroup %int
%type = OpTypeFunction %void %pointer
%back = OpConstant %long {back}
%ids = OpVariable %input Input
%kernel = OpFunction %void None %type
%x = OpFunctionParameter %pointer
%start = OpLabel
%all = OpLoad %long3 %ids
%id = OpCompositeExtract %long %all 0
%index = OpISub %long %id %back
%element = OpPtrAccessChain %pointer %x %index
%old = OpLoad %int %element
%small = OpUConvert %int %id
%new = OpIAdd %int %old %small
    OpStore %element %new
    OpReturn
    OpFunctionEnd
"""


@pytest.fixture
def bump(device, tmp_path):
    """It makes the kernel `x[id - back] += id`, where `id` is a built-in."""
    assembler = Path(sys.prefix, "bin", "spirv-as")
    if not (assembler.exists() and quirks.takes_spirv(device.handle)):
        pytest.skip("this needs spirv-as, and a driver that takes SPIR-V")

    def made(context, built_in="GlobalInvocationId", back=0):
        text, path = MODULE.format(built_in=built_in, back=back), tmp_path / "bump.spv"
        command = [assembler, "--target-env", "spv1.0", "-o", path, "-"]
        subprocess.run(command, input=text, text=True, check=True)
        return quirks.program_of_spirv(context, path.read_bytes()).build().all_kernels()[0]

    return made


@pytest.mark.parametrize(("built_in", "parts"), [("GlobalInvocationId", 2), ("WorkgroupId", 1)])
def test_a_kernel_is_split_only_where_that_is_right(recorder, device, bump, built_in, parts):
    (context, queue), x = queue_on([device]), np.ones(4096, np.int32)
    with lab.capture(jobs=True) as captured:
        bump(context, built_in)(queue, x.shape, (1,), memory := buffer_of(context, x))
    cl.enqueue_copy(queue, x, memory)
    assert captured.timeline.kernels.name.tolist() == ["bump"]
    assert OWN in repr(lab.verify(job := captured.job("bump"), devices="cpu/2"))  # noqa: RUF018
    run = lab.run(job, devices="cpu/2", share=0.5)
    assert run.chunks.device.nunique() == parts
    assert any("runs whole" in note for note in run.notes) == (parts == 1)
    assert np.array_equal(job.args[0].view(np.int32), x)


def test_a_kernel_that_asks_for_its_range_gets_no_launch_for_a_remainder(recorder, device, bump):
    (context, queue), x = queue_on([device]), np.zeros(10_007, np.int32)
    with lab.capture(jobs=True) as captured:
        bump(context, "GlobalSize", back=10_000)(queue, (10_003,), None, buffer_of(context, x))
    lab.run(job := captured.job("bump"), devices="cpu/2")
    assert np.flatnonzero(job.args[0].view(np.int32)).tolist() == [3]


def test_a_file_of_spirv_is_a_kernel(recorder, device, bump, tmp_path):
    bump(queue_on([device])[0])
    kernel, x = lab.Kernel.from_file(tmp_path / "bump.spv", "bump"), np.zeros(64, np.int32)
    lab.run(job := lab.Job(kernel, 64, [x]), devices=device)
    assert x.tolist() == list(range(64))
    with pytest.raises(lab.LabError, match="needs a kernel's OpenCL C"):
        lab.verify(job, devices=device, sanitize=True)


def test_a_kernel_may_reach_before_its_pointer(recorder, device, bump):
    context, queue = queue_on([device])
    with lab.capture(jobs=True) as captured:
        (shared := cl.csvm_empty(context, 300, np.int32))[:] = 1
        bump(context, back=8)(queue, (256,), None, cl.SVM(shared[20:])).wait()
    lab.run(job := captured.job("bump"), devices="cpu/2", share=0.5)
    assert job.args[0].view(np.int32).tolist() == [1] * 12 + list(range(1, 257)) + [1] * 32


@pytest.mark.parametrize(
    ("mangled", "name"),
    [
        ("_ZTSZZ4mainENKUlRN4sycl3_V17handlerEE_clES2_E6smooth", "smooth"),
        ("_ZTSN4sycl3_V16detail19__pf_kernel_wrapperIZ4mainE4bumpEE", "bump"),
        ("_ZTSZ5solvevEUlN4sycl3_V12idILi1EEEE_", "solve"),
        ("_ZTS5ScaleIfE", "Scale<float>"),
        ("_Znot_mangled", "_Znot_mangled"),
    ],
)
def test_a_name_is_as_its_author_wrote_it(recorder, mangled, name):
    assert demangled(mangled) == name


@pytest.fixture(scope="module")
def sycl_program(tmp_path_factory):
    if not (compiler := os.environ.get("SYCLCXX")):
        pytest.skip("make test-sycl runs this")
    source, program = (
        Path(__file__).with_name("programs.cpp"),
        tmp_path_factory.mktemp("sycl") / "app",
    )
    subprocess.run([compiler, "-fsycl", source, "-o", program], check=True)
    return program


@pytest.mark.sycl
@pytest.mark.parametrize(
    ("scene", "names", "printed"),
    [("buffers", {"scale"}, 54), ("usm", {"bump", "total"}, 22 * 100_003)],
)
def test_a_sycl_program(recorder, sycl_program, scene, names, printed, capfd):
    captured = lab.Program([sycl_program, scene]).capture(jobs=True)
    assert int(capfd.readouterr().out) == printed
    assert set(captured.launches.name) == names
    assert set(captured.launches.reason) == {""}
    for name in names:
        assert OWN in repr(lab.verify(captured.job(name), devices="pair"))
    assert OWN in repr(lab.verify(captured.chain(), devices="pair"))


@pytest.mark.sycl
def test_copies_of_usm_are_found_to_be_round_trips(recorder, sycl_program):
    timeline = lab.Program([sycl_program, "usm"]).capture().timeline
    assert "roundtrip" in {each.cause for each in timeline.explain()}
