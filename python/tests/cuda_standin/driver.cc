// A stand-in for libcuda.so.1, with two devices. It is compiled against NVIDIA's own header.
//
// The host cannot touch device memory. Work stays in its stream's queue until something waits for
// that stream, so a missing wait or a wrong stream gives a wrong result every time.
#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <deque>
#include <functional>
#include <mutex>
#include <string>

#include "threads.h"

enum Counter {  // `Counts` in __init__.py
  LAUNCHES, ALLOCATIONS, FREES, UPLOADS, DOWNLOADS, WAITS, PINNED_BYTES, MODULES, DEVICE_BYTES,
  LAUNCHES_OFF_DEFAULT_STREAM, WAITS_OFF_DEFAULT_STREAM,
};

struct Settings {  // `Settings` in __init__.py
  long order = FORWARD, device_bytes = 8l << 30, driver_version = CUDA_VERSION;
};

extern "C" {
long fake_counts[16];
Settings standin_settings;
}

struct CUctx_st {
  int device;
};

struct CUfunc_st {
  const KernelInfo* kernel;
  std::string name;
  int device;
};

struct CUmod_st {
  void* library;
  int file, device;
  std::map<std::string, CUfunc_st> functions;
};

struct CUevent_st {
  CUstream stream;
};

using Work = std::function<CUresult()>;

constexpr size_t ARENA_BYTES = 1ul << 38, PAGE = 4096, MOST_POISONED = 1 << 24;
constexpr int DEVICES = 2, MOST_ARGUMENT_BYTES = 32764;
constexpr int ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

static auto& lock = *new std::recursive_mutex;
static auto& queues = *new std::map<CUstream, std::deque<Work>>;
static auto& stream_devices = *new std::map<CUstream, int>;
static auto& pinned = *new std::map<uintptr_t, size_t>;
static CUctx_st contexts[DEVICES] = {{0}, {1}};
static thread_local CUcontext context_stack[16];
static thread_local int context_depth;
static char* arena = (char*)mmap(nullptr, ARENA_BYTES, PROT_NONE, ANONYMOUS, -1, 0);

static CUcontext& current() { return context_stack[context_depth]; }

#define ENTER                        \
  std::lock_guard<std::recursive_mutex> held(lock); \
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT

static CUresult refuse(const char* what) {
  fprintf(stderr, "CUDA stand-in: %s\n", what);
  return CUDA_ERROR_INVALID_VALUE;
}

static size_t whole_pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

static size_t arena_top() {
  if (allocations.empty()) return 0;
  auto& [address, last] = *allocations.rbegin();
  return address - (uintptr_t)arena + whole_pages(last.bytes) + PAGE;
}

static CUstream named(CUstream stream) { return stream == CU_STREAM_LEGACY ? nullptr : stream; }

static CUresult run_queue(CUstream stream) {
  CUresult result = CUDA_SUCCESS;
  for (auto& queue = queues[named(stream)]; !queue.empty();) {
    Work work = std::move(queue.front());
    queue.pop_front();
    if (!result) result = work();
  }
  return result;
}

static CUresult finish(CUstream stream) {
  if (queues[named(stream)].empty()) return CUDA_SUCCESS;
  mprotect(arena, arena_top(), PROT_READ | PROT_WRITE);
  CUresult result = run_queue(stream);
  mprotect(arena, arena_top(), PROT_NONE);
  return result;
}

static CUresult finish_all() {
  CUresult result = CUDA_SUCCESS;
  for (auto& [stream, queue] : queues) result = std::max(result, finish(stream));
  return result;
}

static CUresult enqueue(CUstream stream, Work work) {
  auto owner = stream_devices.find(stream);
  if (owner != stream_devices.end() && owner->second != current()->device) {
    return refuse("the stream is another device's");
  }
  queues[named(stream)].push_back(std::move(work));
  return CUDA_SUCCESS;
}

static bool is_pinned(const void* pointer, size_t bytes) {
  auto found = pinned.upper_bound((uintptr_t)pointer);
  return found != pinned.begin() && (--found, (uintptr_t)pointer + bytes <= found->first + found->second);
}

static CUresult enqueue_copy(void* to, const void* from, size_t bytes, CUstream stream) {
  return enqueue(stream, [=] { return memcpy(to, from, bytes), CUDA_SUCCESS; });
}

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) {
  *version = standin_settings.driver_version;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal memory access was encountered"
          : error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
          : error == CUDA_ERROR_INVALID_DEVICE ? "invalid device ordinal"
          : error == CUDA_ERROR_INVALID_IMAGE ? "device kernel image is invalid"
          : error == CUDA_ERROR_INVALID_CONTEXT ? "invalid device context"
                                                : "invalid argument";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** text) { return cuGetErrorString(error, text); }

// Devices and contexts

CUresult cuDeviceGetCount(int* count) { return *count = DEVICES, CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int number) {
  *device = number;
  return number >= 0 && number < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  return strncpy(name, "stand-in", length), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR     ? 9
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR   ? 0
           : attribute == CU_DEVICE_ATTRIBUTE_WARP_SIZE                  ? threads::WARP
           : attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK ? threads::SHARED_BYTES
                                                                         : threads::MOST;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &contexts[device];
  return cuDeviceGet(&device, device);
}

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current(), CUDA_SUCCESS; }

CUresult cuCtxSetCurrent(CUcontext context) { return current() = context, CUDA_SUCCESS; }

CUresult cuCtxPushCurrent(CUcontext context) {
  if (!context || context_depth == 15) return refuse("a context cannot be pushed");
  context_stack[++context_depth] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (!context_depth) return refuse("no context has been pushed");
  if (context) *context = current();
  context_depth--;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  ENTER;
  return *device = current()->device, CUDA_SUCCESS;
}

// Streams. None waits for the default one.

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  ENTER;
  stream_devices[*stream = (CUstream) new char] = current()->device;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  ENTER;
  finish(stream);
  queues.erase(stream);
  if (!stream_devices.erase(stream)) return refuse("an unknown stream is destroyed");
  delete (char*)stream;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER;
  fake_counts[WAITS]++;
  fake_counts[WAITS_OFF_DEFAULT_STREAM] += named(stream) != nullptr;
  return finish(stream);
}

CUresult cuEventCreate(CUevent* event, unsigned) { return *event = new CUevent_st, CUDA_SUCCESS; }

CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) { return event->stream = stream, CUDA_SUCCESS; }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  ENTER;
  return enqueue(stream, [earlier = event->stream] { return run_queue(earlier); });
}

// Memory

CUresult cuMemGetInfo(size_t* free_bytes, size_t* total) {
  *total = standin_settings.device_bytes;
  *free_bytes = *total - fake_counts[DEVICE_BYTES];
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  ENTER;
  if (!bytes) return refuse("an allocation is empty");
  long left = standin_settings.device_bytes - fake_counts[DEVICE_BYTES];
  if (left < 0 || bytes > (size_t)left) return CUDA_ERROR_OUT_OF_MEMORY;
  char* start = arena + arena_top();
  mprotect(start, bytes, PROT_READ | PROT_WRITE);
  memset(start, threads::POISON, std::min(bytes, MOST_POISONED));
  mprotect(start, bytes, PROT_NONE);
  allocations[*address = (uintptr_t)start] = {bytes, current()->device};
  fake_counts[ALLOCATIONS]++;
  fake_counts[DEVICE_BYTES] += bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER;
  auto found = allocations.find(address);
  if (found == allocations.end()) return refuse("what is freed has not been allocated");
  CUresult result = finish_all();
  mmap((void*)address, found->second.bytes, PROT_NONE, ANONYMOUS | MAP_FIXED, -1, 0);
  fake_counts[FREES]++;
  fake_counts[DEVICE_BYTES] -= found->second.bytes;
  allocations.erase(found);
  return result;
}

CUresult cuMemAllocHost(void** pointer, size_t bytes) {
  ENTER;
  if (!bytes) return refuse("an allocation is empty");
  if (bytes > (size_t)standin_settings.device_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0);
  pinned[(uintptr_t)*pointer] = bytes;
  fake_counts[ALLOCATIONS]++;
  fake_counts[PINNED_BYTES] += bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* pointer) {
  ENTER;
  auto found = pinned.find((uintptr_t)pointer);
  if (found == pinned.end()) return refuse("what is freed has not been pinned");
  munmap(pointer, found->second);  // without a wait, so that a copy still under way crashes
  fake_counts[FREES]++;
  fake_counts[PINNED_BYTES] -= found->second;
  pinned.erase(found);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  ENTER;
  if (!bytes) return CUDA_SUCCESS;
  if (!allocation_of(to, bytes)) return refuse("an upload is out of bounds");
  fake_counts[UPLOADS]++;
  if (is_pinned(from, bytes)) return enqueue_copy((void*)to, from, bytes, stream);
  std::string staged((const char*)from, bytes);
  return enqueue(stream, [to, staged = std::move(staged)] {
    return staged.copy((char*)to, staged.size()), CUDA_SUCCESS;
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER;
  if (!bytes) return CUDA_SUCCESS;
  if (!allocation_of(from, bytes)) return refuse("a download is out of bounds");
  fake_counts[DOWNLOADS]++;
  CUresult result = enqueue_copy(to, (void*)from, bytes, stream);
  return result || is_pinned(to, bytes) ? result : cuStreamSynchronize(stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  ENTER;
  if (!bytes) return CUDA_SUCCESS;
  if (!allocation_of(to, bytes) || !allocation_of(from, bytes)) return refuse("a copy is out of bounds");
  return enqueue_copy((void*)to, (void*)from, bytes, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  ENTER;
  if (bytes && !allocation_of(to, bytes)) return refuse("a memset is out of bounds");
  return enqueue(stream, [=] { return memset((void*)to, byte, bytes), CUDA_SUCCESS; });
}

// Kernels. An image is what the stand-in's nvcc writes: a mark, a size and a shared library.

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER;
  if (memcmp(image, "STAND-IN", 8)) return CUDA_ERROR_INVALID_IMAGE;
  int file = memfd_create("kernels.so", MFD_CLOEXEC);
  if (write(file, (const char*)image + 16, ((const long*)image)[1]) < 0) return CUDA_ERROR_UNKNOWN;
  // By a path that the product's own libraries do not have, since the loader remembers them.
  void* library = dlopen(("/proc/self/./fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  if (!library) return refuse(dlerror());
  *module = new CUmod_st{library, file, current()->device};
  fake_counts[MODULES]++;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER;
  CUresult result = finish_all();
  dlclose(module->library);
  close(module->file);
  delete module;
  fake_counts[MODULES]--;
  return result;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER;
  auto kernel = (const KernelInfo*)dlsym(module->library, ("info_" + std::string(name)).c_str());
  if (!kernel) return CUDA_ERROR_NOT_FOUND;
  *function = &module->functions.try_emplace(name, CUfunc_st{kernel, name, module->device}).first->second;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned x, unsigned y, unsigned z, unsigned, CUstream stream,
                        void** arguments, void** extra) {
  ENTER;
  Index grid{grid_x, grid_y, grid_z}, block{x, y, z};
  if (extra || function->device != current()->device) return refuse("the kernel is another device's");
  if (!threads::count(grid) || grid_x >> 31 || grid_y >> 16 || grid_z >> 16 ||
      !threads::count(block) || threads::count(block) > threads::MOST) {
    return refuse("a grid is empty or too large");
  }
  const KernelInfo& kernel = *function->kernel;
  std::vector<uint64_t> words(kernel.argument_count);
  if (8 * kernel.argument_count > MOST_ARGUMENT_BYTES) return refuse("too many arguments");
  for (int i = 0; i < kernel.argument_count; i++) memcpy(&words[i], arguments[i], kernel.argument_bytes[i]);
  if (getenv("CUDA_STANDIN_TRACE")) fprintf(stderr, "%s<<<%u, %u>>>\n", function->name.c_str(), grid_x, x);
  fake_counts[LAUNCHES]++;
  fake_counts[LAUNCHES_OFF_DEFAULT_STREAM] += named(stream) != nullptr;
  return enqueue(stream, [=]() mutable {
    std::vector<void*> places;
    for (uint64_t& word : words) places.push_back(&word);
    Launch launch{function->kernel, function->name.c_str(), grid, block, places.data(),
                  function->device, (Order)standin_settings.order};
    return threads::run(launch) ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS;
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY,
                        c->blockDimZ, c->sharedMemBytes, c->hStream, arguments, extra);
}

// TVM links this, and nothing here calls it.
int unsupported() __asm__("cuTensorMapEncodeTiled");
int unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }
}
