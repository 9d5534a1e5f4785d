/* As much of libcuda as Triton's launcher links to. Loading and launching call back into Python. */

#include <cuda.h>
#include <stdint.h>

/* Gives a handle, or 0 on failure. */
typedef uintptr_t (*Load)(const void *image, const char *name);
/* `shape` holds the grid's three sizes, the block's three, and the bytes of shared memory. 0 is failure. */
typedef int (*Launch)(uintptr_t handle, const unsigned *shape, uintptr_t stream, void **arguments);

static Load load;
static Launch launch;
static int shared_bytes, most_threads;

void emulator_connect(Load on_load, Launch on_launch, int most_shared_bytes, int threads) {
  load = on_load;
  launch = on_launch;
  shared_bytes = most_shared_bytes;
  most_threads = threads;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)image; /* Triton asks for the function while the image is still alive */
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = load ? (CUfunction)load(module, name) : 0;
  return *function ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments, void **extra) {
  unsigned shape[] = {config->gridDimX,  config->gridDimY,  config->gridDimZ,      config->blockDimX,
                      config->blockDimY, config->blockDimZ, config->sharedMemBytes};
  if (config->numAttrs || extra) return CUDA_ERROR_NOT_SUPPORTED;
  if (config->sharedMemBytes > (unsigned)shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  int ran = launch && launch((uintptr_t)function, shape, (uintptr_t)config->hStream, arguments);
  return ran ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? most_threads : 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  int of_shared_memory = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ||
                         attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR;
  *value = of_shared_memory ? shared_bytes : 0;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_NOT_SUPPORTED ? "the emulator does not model this" : "the emulator refused";
  return CUDA_SUCCESS;
}

/* A context is always current, and its memory is the host's. */

CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)1; return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return cuCtxGetCurrent(context); }
CUresult cuCtxGetDevice(CUdevice *device) { *device = 0; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return CUDA_SUCCESS; }

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  *(CUdeviceptr *)value = pointer;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
