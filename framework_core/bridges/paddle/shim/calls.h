// Reads a kernel's arguments from either of Paddle's two ways of calling it.
#pragma once

#include <cstdarg>
#include <vector>

#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace shim {

using phi::AttributeType;
using phi::DenseTensor;
template <typename T>
using Few = paddle::small_vector<T, 8>;

enum class Kind { TENSOR, OPTIONAL, LIST, OPTIONAL_LIST, FOREIGN };

inline Kind kind_of(const phi::TensorArgDef &def) {
  using List = std::vector<const DenseTensor *>;
  auto is = [&](const std::type_info &type) { return def.type_index == std::type_index(type); };
  if (is(typeid(DenseTensor)) || is(typeid(DenseTensor *))) return Kind::TENSOR;
  if (is(typeid(paddle::optional<DenseTensor>))) return Kind::OPTIONAL;
  if (is(typeid(List)) || is(typeid(std::vector<DenseTensor *>))) return Kind::LIST;
  if (is(typeid(std::vector<const phi::TensorBase *>))) return Kind::LIST;
  return is(typeid(paddle::optional<List>)) ? Kind::OPTIONAL_LIST : Kind::FOREIGN;
}

inline bool is_sparse(const phi::TensorArgDef &def) {
  return std::strstr(def.type_index.name(), "Sparse");
}

struct Signature {
  std::vector<Kind> inputs, outputs;
  std::vector<AttributeType> attributes;
};

// One argument. An absent tensor is a null entry, and an absent list is empty.
using Group = paddle::small_vector<DenseTensor *, 2>;

struct KernelCall {
  const phi::DeviceContext *context;
  Few<Group> inputs, outputs;
  Few<phi::Attribute> attributes;
};

// Eager mode calls a kernel through a pointer of its own C++ type. On both ABIs integers and
// pointers fill one set of registers, floats another, and the rest follow in order on the stack.
// So a function that names every register can read any such call.
struct Registers {
#if defined(__x86_64__)
  static constexpr int WORDS = 5;  // after the context
#elif defined(__aarch64__)
  static constexpr int WORDS = 7;
#else
#error "the Paddle bridge knows the calling conventions of x86-64 and AArch64 only"
#endif
  uint64_t words[WORDS];
  double reals[8];
  va_list stack;
  int next_word = 0, next_real = 0;

  template <typename T>
  T take() {
    uint64_t bits;
    if (std::is_floating_point_v<T> && next_real < 8) {
      std::memcpy(&bits, &reals[next_real++], sizeof bits);
    } else if (!std::is_floating_point_v<T> && next_word < WORDS) {
      bits = words[next_word++];
    } else {
      bits = va_arg(stack, uint64_t);
    }
    T value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }
};

// A place is passed as a struct, which `Registers` cannot read.
inline bool is_readable(AttributeType type) {
  return type != AttributeType::PLACE && type != AttributeType::UNDEFINED;
}

inline phi::Attribute take_attribute(Registers &from, AttributeType type) {
  switch (type) {
    case AttributeType::BOOL: return from.take<bool>();
    case AttributeType::INT32: return from.take<int>();
    case AttributeType::INT64: return from.take<int64_t>();
    case AttributeType::FLOAT32: return from.take<float>();
    case AttributeType::FLOAT64: return from.take<double>();
    case AttributeType::DATA_TYPE: return from.take<phi::DataType>();
    case AttributeType::DATA_LAYOUT: return from.take<phi::DataLayout>();
    case AttributeType::STRING: return *from.take<std::string *>();
    case AttributeType::BOOLS: return *from.take<std::vector<bool> *>();
    case AttributeType::INT32S: return *from.take<std::vector<int> *>();
    case AttributeType::INT64S: return *from.take<std::vector<int64_t> *>();
    case AttributeType::FLOAT32S: return *from.take<std::vector<float> *>();
    case AttributeType::FLOAT64S: return *from.take<std::vector<double> *>();
    case AttributeType::STRINGS: return *from.take<std::vector<std::string> *>();
    case AttributeType::SCALAR: return *from.take<phi::Scalar *>();
    case AttributeType::SCALARS: return *from.take<std::vector<phi::Scalar> *>();
    default: return *from.take<phi::IntArray *>();
  }
}

inline Group take_group(Registers &from, Kind kind) {
  using List = std::vector<DenseTensor *>;
  if (kind == Kind::TENSOR) return {from.take<DenseTensor *>()};
  if (kind == Kind::OPTIONAL) return {from.take<paddle::optional<DenseTensor> *>()->get_ptr()};
  List *list =
      kind == Kind::LIST ? from.take<List *>() : from.take<paddle::optional<List> *>()->get_ptr();
  return list ? Group(list->begin(), list->end()) : Group();
}

inline void read(KernelCall &call, const Signature &signature, Registers &from) {
  for (Kind kind : signature.inputs) call.inputs.push_back(take_group(from, kind));
  for (auto type : signature.attributes) call.attributes.push_back(take_attribute(from, type));
  for (Kind kind : signature.outputs) call.outputs.push_back(take_group(from, kind));
}

// In a static program, a scalar or a shape may be the result of another op.
inline phi::Attribute resolved(const phi::Attribute &attribute, AttributeType type) {
  if (auto *one = paddle::get_if<phi::TensorRef>(&attribute)) {
    if (type == AttributeType::SCALAR) return phi::Scalar(*one->Get());
    return phi::IntArray(*one->Get());
  }
  auto *several = paddle::get_if<std::vector<phi::TensorRef>>(&attribute);
  return several ? phi::Attribute(phi::IntArray(*several)) : attribute;
}

inline void read(KernelCall &call, const Signature &signature, phi::KernelContext &from) {
  call.context = &from.GetDeviceContext<phi::DeviceContext>();
  for (size_t i = 0; i < signature.inputs.size(); i++) {
    Group &group = call.inputs.emplace_back();
    for (auto [at, end] = from.InputRangeAt(i); at < end; at++) {
      auto *x = static_cast<const DenseTensor *>(from.MutableInputAt(at));
      if (x || signature.inputs[i] != Kind::OPTIONAL_LIST) {
        group.push_back(const_cast<DenseTensor *>(x));
      }
    }
  }
  for (size_t i = 0; i < signature.attributes.size(); i++) {
    call.attributes.push_back(resolved(from.AttrAt(i), signature.attributes[i]));
  }
  for (size_t i = 0; i < signature.outputs.size(); i++) {
    Group &group = call.outputs.emplace_back();
    for (auto [at, end] = from.OutputRangeAt(i); at < end; at++) {
      group.push_back(from.MutableOutputAt<DenseTensor>(at));
    }
  }
}

// Paddle gives a kernel's function no data of its own, so each kernel needs an address of its own.
// Stub i puts i into the unused top bits of the first argument, and jumps to dsdk_paddle_enter.
constexpr size_t STUB_COUNT = 16384, STUB_BYTES = 32, STUB_SHIFT = 48;
extern "C" __attribute__((visibility("hidden"))) char dsdk_paddle_stubs[];
asm(R"(
  .pushsection .text
  .balign 32
dsdk_paddle_stubs:
  .set dsdk_stub, 0
  .rept 16384
)"
#if defined(__x86_64__)
    "endbr64\n movabs $(dsdk_stub << 48), %rax\n or %rax, %rdi\n jmp dsdk_paddle_enter\n"
#else
    "hint 34\n movk x0, #dsdk_stub, lsl #48\n b dsdk_paddle_enter\n"
#endif
    R"(
  .balign 32
  .set dsdk_stub, dsdk_stub + 1
  .endr
  .popsection
)");

}  // namespace shim
