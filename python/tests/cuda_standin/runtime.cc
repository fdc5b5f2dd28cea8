// A stand-in for libcudart.so.13 on the stand-in driver: what TVM's own CUDA runtime calls.
#include <cuda.h>

enum Direction { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2 };

extern "C" {

int cudaSetDevice(int device) {
  CUcontext context;
  int error = cuDevicePrimaryCtxRetain(&context, device);
  return error ? error : cuCtxSetCurrent(context);
}

int cudaGetDevice(int* device) {
  if (cuCtxGetDevice(device)) cudaSetDevice(*device = 0);
  return 0;
}

static void start() {
  int device;
  cudaGetDevice(&device);
}

int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }

int cudaDeviceGetAttribute(int* value, CUdevice_attribute attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}

int cudaMalloc(CUdeviceptr* address, size_t bytes) {
  start();
  *address = 0;
  return bytes ? cuMemAlloc(address, bytes) : 0;
}

int cudaFree(CUdeviceptr address) { return address ? (start(), cuMemFree(address)) : 0; }

int cudaMemcpyAsync(void* to, void* from, size_t bytes, int direction, CUstream stream) {
  start();
  if (direction == HOST_TO_DEVICE) return cuMemcpyHtoDAsync((CUdeviceptr)to, from, bytes, stream);
  if (direction == DEVICE_TO_HOST) return cuMemcpyDtoHAsync(to, (CUdeviceptr)from, bytes, stream);
  return cuMemcpyDtoDAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream);
}

int cudaMemGetInfo(size_t* free_bytes, size_t* total) { return cuMemGetInfo(free_bytes, total); }

int cudaStreamSynchronize(CUstream stream) { return start(), cuStreamSynchronize(stream); }

int cudaStreamCreateWithFlags(CUstream* stream, unsigned flags) {
  return start(), cuStreamCreate(stream, flags);
}

int cudaStreamDestroy(CUstream stream) { return cuStreamDestroy(stream); }

int cudaEventCreate(CUevent* event) { return cuEventCreate(event, 0); }

int cudaEventDestroy(CUevent event) { return cuEventDestroy(event); }

int cudaEventRecord(CUevent event, CUstream stream) { return cuEventRecord(event, stream); }

int cudaStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return cuStreamWaitEvent(stream, event, flags);
}

const char* cudaGetErrorString(CUresult error) {
  const char* text;
  return cuGetErrorString(error, &text), text;
}

const char* cudaGetErrorName(CUresult error) { return cudaGetErrorString(error); }

int cudaGetLastError() { return 0; }

int cudaPeekAtLastError() { return 0; }

#define UNSUPPORTED(name) \
  int name() { return CUDA_ERROR_NOT_SUPPORTED; }
UNSUPPORTED(cudaEventElapsedTime)
UNSUPPORTED(cudaEventSynchronize)
UNSUPPORTED(cudaFreeHost)
UNSUPPORTED(cudaGetDeviceProperties)
UNSUPPORTED(cudaGraphDestroy)
UNSUPPORTED(cudaGraphExecDestroy)
UNSUPPORTED(cudaGraphInstantiate)
UNSUPPORTED(cudaGraphLaunch)
UNSUPPORTED(cudaMallocHost)
UNSUPPORTED(cudaMemcpyPeerAsync)
UNSUPPORTED(cudaStreamBeginCapture)
UNSUPPORTED(cudaStreamCreate)
UNSUPPORTED(cudaStreamEndCapture)
}
