// A double of cuDNN's backend, under the real frontend. Its heuristic offers an engine that is not repeatable first.
#include "tests/cuda/emulator/cudnn.hpp"

#include <algorithm>

using namespace vit::emulator;

// NOLINTNEXTLINE(readability-identifier-naming): the real header names it
struct cudnnContext {
  cudaStream_t stream = nullptr;
};

namespace {

constexpr std::int64_t kEngines = 2;

Descriptor& open(cudnnBackendDescriptor_t descriptor) { return *static_cast<Descriptor*>(descriptor); }

std::size_t size_of(cudnnBackendAttributeType_t type) {
  if (type == CUDNN_TYPE_BOOLEAN || type == CUDNN_TYPE_CHAR) return 1;
  const bool wide =
      type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE || type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_HANDLE;
  return wide ? 8 : 4;
}

template <class T>
Descriptor::Attribute attribute_of(T value) {
  const auto* first = reinterpret_cast<const char*>(&value);
  return {1, {first, first + sizeof value}};
}

// The frontend asks for them by giving a matmul a result in f32 that reaches memory.
bool uses_atomics(const Descriptor& graph) {
  return std::ranges::any_of(graph.attributes.at(CUDNN_ATTR_OPERATIONGRAPH_OPS).children,
                             [](const Descriptor& operation) {
                               if (operation.type != CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR) return false;
                               const Descriptor& result = operation.child(CUDNN_ATTR_OPERATION_MATMUL_CDESC);
                               return !result.flag(CUDNN_ATTR_TENSOR_IS_VIRTUAL) &&
                                      result.value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE) == CUDNN_DATA_FLOAT;
                             });
}

// Backward, which has several matmuls, either adds up dQ in f32 with atomics, or stores the scores' gradient.
std::int64_t workspace_of(const Descriptor& graph) {
  std::int64_t largest = 0;
  int matmuls = 0;
  for (const Descriptor& operation : graph.attributes.at(CUDNN_ATTR_OPERATIONGRAPH_OPS).children) {
    if (operation.type != CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR) continue;
    const auto sizes =
        operation.child(CUDNN_ATTR_OPERATION_MATMUL_CDESC).list<std::int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS);
    const auto padded = [](std::int64_t size) { return (size + 127) / 128 * 128; };
    largest = std::max(largest, 2 * sizes[0] * sizes[1] * padded(sizes[2]) * padded(sizes[3]));
    ++matmuls;
  }
  return 4096 + (matmuls > 2 && !uses_atomics(graph) ? largest : 0);
}

const Descriptor& graph_of(const Descriptor& plan) {
  return plan.child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
      .child(CUDNN_ATTR_ENGINECFG_ENGINE)
      .child(CUDNN_ATTR_ENGINE_OPERATION_GRAPH);
}

Descriptor engine_config(const Descriptor& graph, std::int64_t index) {
  Descriptor engine{
      CUDNN_BACKEND_ENGINE_DESCRIPTOR,
      {{CUDNN_ATTR_ENGINE_OPERATION_GRAPH, {1, {}, {graph}}}, {CUDNN_ATTR_ENGINE_GLOBAL_INDEX, attribute_of(index)}},
      true};
  if (index == 0)
    engine.attributes[CUDNN_ATTR_ENGINE_NUMERICAL_NOTE] = attribute_of(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
  return {CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
          {{CUDNN_ATTR_ENGINECFG_ENGINE, {1, {}, {engine}}},
           {CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED, attribute_of(std::int32_t{0})},
           {CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE, attribute_of(workspace_of(graph))}},
          true};
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
std::size_t cudnnGetVersion() { return setting("EMULATED_CUDNN", CUDNN_VERSION); }
const char* cudnnGetErrorString(cudnnStatus_t /*status*/) { return "an emulated error"; }
void cudnnGetLastErrorString(char* message, std::size_t /*size*/) { *message = 0; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  require_no_capture("cudnnCreate");
  *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  *stream = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* descriptor) {
  *descriptor = new Descriptor{type};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  delete &open(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, std::int64_t count, const void* values) {
  require(!open(descriptor).finalized, "a finalized cuDNN descriptor is changed");
  Descriptor::Attribute& attribute = open(descriptor).attributes[name] = {count};
  if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    attribute.bytes.assign(static_cast<const char*>(values), static_cast<const char*>(values) + count * size_of(type));
    return CUDNN_STATUS_SUCCESS;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    attribute.children.push_back(open(static_cast<const cudnnBackendDescriptor_t*>(values)[i]));
    require(attribute.children.back().finalized, "a cuDNN descriptor is used before it is finalized");
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t opaque) {
  Descriptor& descriptor = open(opaque);
  descriptor.finalized = true;
  if (descriptor.type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) {
    const Descriptor& graph = descriptor.child(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
    descriptor.attributes[CUDNN_ATTR_ENGINEHEUR_RESULTS] = {
        kEngines, {}, {engine_config(graph, 0), engine_config(graph, 1)}};
  } else if (descriptor.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    require_no_capture("building a cuDNN plan");
    if (lists("EMULATED_REFUSES", "cudnn_plans")) return CUDNN_STATUS_NOT_SUPPORTED;
    count("cudnn_plan");
    descriptor.attributes[CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE] = attribute_of(workspace_of(graph_of(descriptor)));
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, std::int64_t wanted, std::int64_t* count,
                                       void* values) {
  const Descriptor::Attribute attribute =
      open(descriptor).has(name) ? open(descriptor).attributes.at(name) : Descriptor::Attribute{};
  if (count != nullptr) *count = attribute.count;
  for (std::int64_t i = 0; i < std::min(wanted, attribute.count) && values != nullptr; ++i) {
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      open(static_cast<cudnnBackendDescriptor_t*>(values)[i]) = attribute.children[i];
    } else {
      std::memcpy(static_cast<char*>(values) + i * size_of(type), &attribute.bytes[i * size_of(type)], size_of(type));
    }
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t opaque) {
  const Descriptor& engine =
      open(plan).child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).child(CUDNN_ATTR_ENGINECFG_ENGINE);
  const Descriptor& pack = open(opaque);
  const Descriptor& graph = graph_of(open(plan));
  if (engine.has(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) || uses_atomics(graph)) count("unrepeatable");
  void* workspace = pack.value<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  const std::int64_t bytes = workspace_of(graph);
  require_on_device(workspace, bytes, "cuDNN's workspace");
  const auto names = pack.list<std::int64_t>(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  const auto addresses = pack.list<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  std::map<std::int64_t, void*> pointers;
  for (std::size_t i = 0; i < names.size(); ++i) pointers[names[i]] = addresses.at(i);
  enqueue(handle->stream, "cudnn",
          [=, work = bind_graph(graph.attributes.at(CUDNN_ATTR_OPERATIONGRAPH_OPS).children, pointers)] {
            std::memset(workspace, 0xFF, bytes);
            work();
          });
  return CUDNN_STATUS_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
