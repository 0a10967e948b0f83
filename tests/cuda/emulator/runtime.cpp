// Doubles of the runtime's devices, memory and copies.
#include <cstdio>
#include <cstring>

#include "tests/cuda/emulator/machine.hpp"

using namespace vit::emulator;

namespace {

int selected = -1;
Allocations pinned;

// These calls may wait for the whole device.
void synchronise(const char* call) {
  require(selected >= 0, "memory is used before a device was selected");
  require_no_capture(call);
  finish_all();
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorNoKernelImageForDevice ? "no kernel image is available" : "an emulated error";
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = setting("EMULATED_DRIVER", 99000);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (setting("EMULATED_DRIVER", 99000) / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  *count = setting("EMULATED_GPUS", 64);
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int ordinal) {
  require(ordinal >= 0 && ordinal < setting("EMULATED_GPUS", 64), "there is no such device");
  selected = ordinal;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = selected;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int ordinal) {
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "emulated GPU");
  properties->uuid.bytes[15] = static_cast<char>(ordinal);
  properties->major = setting("EMULATED_ARCH", 90) / 10;
  properties->minor = setting("EMULATED_ARCH", 90) % 10;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, const void* /*kernel*/) {
  return setting("EMULATED_ARCH", 90) >= 75 ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *total = static_cast<std::size_t>(setting("EMULATED_MIB", 4096)) << 20U;
  *free = *total - bytes_in_use();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, std::size_t bytes) {
  synchronise("cudaMalloc");
  *pointer = allocate_on_device(bytes);
  return *pointer != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void* pointer) {
  synchronise("cudaFree");
  free_on_device(pointer);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, std::size_t bytes) {
  synchronise("cudaMallocHost");
  *pointer = ::operator new(bytes);
  pinned[static_cast<const char*>(*pointer)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  synchronise("cudaFreeHost");
  require(pinned.erase(static_cast<const char*>(pointer)) == 1, "cudaFreeHost of what cudaMallocHost did not return");
  ::operator delete(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToDevice) {
    for (const void* side : {from, static_cast<const void*>(to)}) require_on_device(side, bytes, "a side of a copy");
    enqueue(stream, "copy", [=] { std::memcpy(to, from, bytes); });
    return cudaSuccess;
  }
  require(kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToHost, "a copy's direction is not emulated");
  require_on_device(kind == cudaMemcpyHostToDevice ? to : from, bytes, "a copy's device side");
  // A copy from other host memory may block, and a graph could not replay it.
  require(is_within(pinned, kind == cudaMemcpyHostToDevice ? from : to, bytes), "a copy's host side is not pinned");
  count(kind == cudaMemcpyHostToDevice ? "bytes_up" : "bytes_down", static_cast<std::int64_t>(bytes));
  if (kind == cudaMemcpyHostToDevice && others_are_busy(stream))
    count("bytes_up_beside_work", static_cast<std::int64_t>(bytes));
  if (kind == cudaMemcpyDeviceToHost && setting("EMULATED_DRY", 0) != 0) std::memset(to, 0, bytes);
  enqueue(stream, "copy", [=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemset2DAsync(void* to, std::size_t pitch, int value, std::size_t width, std::size_t rows,
                              cudaStream_t stream) {
  require(width <= pitch && pitch < std::size_t{1} << 31U, "a memset's pitch is out of range");
  require_on_device(to, (rows - 1) * pitch + width, "a memset's target");
  enqueue(stream, "memset", [=] {
    for (std::size_t row = 0; row < rows; ++row) std::memset(static_cast<char*>(to) + row * pitch, value, width);
  });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  require_on_device(to, bytes, "a memset's target");
  enqueue(stream, "memset", [=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}

// cuDNN's frontend links these for timing its plans.
cudaError_t cudaEventCreate(cudaEvent_t* /*event*/) { reject("cuDNN's plans are timed"); }
cudaError_t cudaEventSynchronize(cudaEvent_t /*event*/) { reject("the host blocks on an event"); }
cudaError_t cudaDeviceSynchronize() { reject("the host blocks on the device"); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
