"""Launches through Triton's real CUDA launcher, into a stand-in for the driver that notes what arrives."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import triton

import fuseline
from fuseline.runtime.triton import gpu, launch

DRIVER = """
#include <cuda.h>
#include <string.h>
long seen[7];  /* programs, threads, stream, function, two addresses and a size */
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  long now[] = {config->gridDimX, config->blockDimX, (long)config->hStream, (long)function,
                *(long*)arguments[0], *(long*)arguments[1], *(int*)arguments[2]};
  memcpy(seen, now, sizeof now);
  return 0;
}
CUresult cuCtxGetCurrent(CUcontext* context) { *context = (CUcontext)1; return 0; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) { *module = (CUmodule)1; return 0; }
CUresult cuModuleGetFunction(CUfunction* found, CUmodule module, const char* name) {
  *found = (CUfunction)77;
  return strcmp(name, "fuseline_sin") ? CUDA_ERROR_NOT_FOUND : 0;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute kind, CUfunction f) { *value = 1024; return 0; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute kind, CUdevice d) { *value = 1024; return 0; }
CUresult cuDriverGetVersion(int* version) { *version = CUDA_VERSION; return 0; }
CUresult cuGetErrorString(CUresult error, const char** text) { *text = "refused"; return 0; }
"""
UNUSED = (
    *("cuCtxGetDevice", "cuCtxGetLimit", "cuCtxSetCurrent", "cuCtxSetLimit", "cuDeviceGet"),
    *("cuDevicePrimaryCtxRetain", "cuFuncSetAttribute", "cuFuncSetCacheConfig", "cuModuleUnload"),
    "cuPointerGetAttribute",
)
STREAM = 1234


def test_launch_reaches_the_driver(tmp_path):
    headers = Path(triton.__file__).parent / "backends/nvidia/include"
    (tmp_path / "used.c").write_text(DRIVER)
    (tmp_path / "unused.c").write_text("".join(f"int {name}() {{ return 0; }}\n" for name in UNUSED))
    command = ["cc", "-shared", "-fPIC", f"-I{headers}", "used.c", "unused.c", "-o", "libcuda.so.1"]
    subprocess.run(command, cwd=tmp_path, check=True)
    folders = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), str(tmp_path))
    result = subprocess.run(
        [sys.executable, __file__], env=os.environ | folders, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def launch_twice():
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device, driver.get_device_capability = lambda: 0, lambda device: (9, 0)
    driver.get_current_stream = lambda device: STREAM
    triton.runtime.driver.set_active(driver)
    seen = (ctypes.c_long * 7).in_dll(ctypes.CDLL("libcuda.so.1"), "seen")
    cuda = mock.Mock(current_device=lambda: 0)
    with (
        mock.patch.object(gpu, "torch", mock.Mock(cuda=cuda)),
        mock.patch.object(launch, "executor_for", lambda device: gpu.Gpu(torch.device("cuda", 0))),
    ):
        fast = fuseline.compile(lambda x: x.sin(), target="triton", strict=True, dynamic=True)
        for x in (torch.zeros(3000), torch.zeros(3000)):
            result = fast(x)
            assert list(seen) == [3, 128, STREAM, 77, x.data_ptr(), result.data_ptr(), 3000], list(seen)


if __name__ == "__main__":
    launch_twice()
